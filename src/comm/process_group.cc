#include "comm/process_group.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/checked_exchange.h"

namespace zerodrift {
namespace {

// A message's size and its first bytes, so that a short one takes a single exchange. There is room
// for the row counts of 256 experts, which a team exchanges in every layer.
struct Header {
  size_t size = 0;
  std::array<std::byte, 1272> first{};

  size_t held() const { return std::min(size, first.size()); }
};

// Sends `bytes` to each of `to`, and returns what each of `from` sends.
std::vector<Bytes> exchange_bytes(Communicator& communicator, Channel channel,
                                  std::span<std::byte> bytes, std::span<const int> to,
                                  std::span<const int> from) {
  Header own{bytes.size()};
  std::ranges::copy(bytes.first(own.held()), own.first.begin());
  std::vector<Header> headers(from.size());
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const int peer : to) sends.push_back(message_of(peer, own));
  for (size_t i = 0; i < from.size(); ++i) receives.push_back(message_of(from[i], headers[i]));
  checked_exchange(communicator, channel, sends, receives);

  std::vector<Bytes> incoming(from.size());
  for (Message& send : sends) send.bytes = bytes.subspan(own.held());
  for (size_t i = 0; i < from.size(); ++i) {
    incoming[i].resize(headers[i].size);
    std::copy_n(headers[i].first.begin(), headers[i].held(), incoming[i].begin());
    receives[i].bytes = std::span(incoming[i]).subspan(headers[i].held());
  }
  checked_exchange(communicator, channel, sends, receives);
  return incoming;
}

}  // namespace

void send_bytes(Communicator& communicator, int peer, Bytes bytes, Channel channel) {
  exchange_bytes(communicator, channel, bytes, {&peer, 1}, {});
}

Bytes receive_bytes(Communicator& communicator, int peer, Channel channel) {
  return std::move(exchange_bytes(communicator, channel, {}, {}, {&peer, 1}).front());
}

std::vector<Bytes> ProcessGroup::all_gather(Bytes own) const {
  std::vector<int> others;
  for (int64_t i = 0; i < size(); ++i) {
    if (i != position()) others.push_back(rank_at(i));
  }
  std::vector<Bytes> all = exchange_bytes(communicator_, channel_, own, others, others);
  all.insert(all.begin() + position(), std::move(own));
  return all;
}

int64_t ProcessGroup::all_reduce_max(int64_t own) const {
  for (const Bytes& other : all_gather(encode(own))) own = std::max(own, decode<int64_t>(other));
  return own;
}

}  // namespace zerodrift
