#include "comm/checked_exchange.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <map>

namespace zerodrift {
namespace {

constexpr int kMostTransmissions = 4;

// A receiver's answer. It is read by the majority of its bits, so it survives damage itself.
using Verdict = uint8_t;
constexpr Verdict kIntact = 0xFF;
constexpr Verdict kDamaged = 0;

bool says_intact(Verdict verdict) { return std::popcount(verdict) > 4; }

// All the messages to one peer, or from it.
struct Transfer {
  std::vector<Message> messages;
  Digest checksum;
  Verdict verdict = kDamaged;
};

using Transfers = std::map<int, Transfer>;  // by peer

Transfers by_peer(std::span<const Message> messages, std::span<const Digest> digests) {
  Transfers transfers;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].bytes.empty()) continue;
    Transfer& transfer = transfers[messages[i].peer];
    transfer.messages.push_back(messages[i]);
    if (digests.empty()) continue;
    const std::array chain{transfer.checksum, digests[i]};
    transfer.checksum = Digest::of(std::as_bytes(std::span(chain)));
  }
  return transfers;
}

std::vector<Message> with_checksums(Transfers& transfers) {
  std::vector<Message> all;
  for (auto& [peer, transfer] : transfers) {
    all.insert(all.end(), transfer.messages.begin(), transfer.messages.end());
    all.push_back(message_of(peer, transfer.checksum));
  }
  return all;
}

std::vector<Message> verdicts(Transfers& transfers) {
  std::vector<Message> all;
  for (auto& [peer, transfer] : transfers) all.push_back(message_of(peer, transfer.verdict));
  return all;
}

std::vector<Digest> digests_of(std::span<const Message> messages) {
  std::vector<Digest> digests;
  for (const Message& message : messages) digests.push_back(Digest::of(message.bytes));
  return digests;
}

}  // namespace

void checked_exchange(Communicator& communicator, Channel channel, std::span<const Message> sends,
                      std::span<const Message> receives, const Checksums& checksums) {
  Transfers outgoing = by_peer(sends, checksums.of_sends);
  Transfers incoming = by_peer(receives, {});
  for (int transmission = 1; !outgoing.empty() || !incoming.empty(); ++transmission) {
    communicator.exchange(channel, with_checksums(outgoing), with_checksums(incoming));
    const Transfers arrived =
        incoming.empty() ? Transfers() : by_peer(receives, checksums.of_receives());
    for (auto& [peer, transfer] : incoming) {
      transfer.verdict = arrived.at(peer).checksum == transfer.checksum ? kIntact : kDamaged;
      if (transfer.verdict == kIntact || transmission < kMostTransmissions) continue;
      communicator.abort(fmt::format("what rank {} sent failed its checksum {} times in a row",
                                     peer, kMostTransmissions));
    }
    communicator.exchange(channel, verdicts(incoming), verdicts(outgoing));

    const auto is_done = [](const auto& one) { return says_intact(one.second.verdict); };
    std::erase_if(incoming, is_done);
    std::erase_if(outgoing, is_done);
    for (const auto& [peer, transfer] : outgoing) {
      for (const Message& one : transfer.messages) {
        communicator.repeated_bytes += std::ssize(one.bytes);
      }
    }
  }
}

void checked_exchange(Communicator& communicator, Channel channel, std::span<const Message> sends,
                      std::span<const Message> receives) {
  checked_exchange(communicator, channel, sends, receives,
                   {digests_of(sends), [&] { return digests_of(receives); }});
}

}  // namespace zerodrift
