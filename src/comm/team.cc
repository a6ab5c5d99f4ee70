#include "comm/team.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace zerodrift {
namespace {

template <class T>
Message message_of(int peer, T& value) {
  return {peer, std::as_writable_bytes(std::span(&value, 1))};
}

}  // namespace

void send_bytes(Communicator& communicator, int peer, Bytes bytes) {
  size_t size = bytes.size();
  communicator.exchange(std::array{message_of(peer, size), Message{peer, bytes}}, {});
}

Bytes receive_bytes(Communicator& communicator, int peer) {
  size_t size = 0;
  communicator.exchange({}, std::array{message_of(peer, size)});
  Bytes bytes(size);
  communicator.exchange({}, std::array{Message{peer, bytes}});
  return bytes;
}

std::vector<Bytes> Team::all_to_all(std::vector<Bytes> outgoing) const {
  std::vector<Bytes> incoming(size());
  std::vector<size_t> sizes_out(size());
  std::vector<size_t> sizes_in(size());
  const auto with_others = [&](const auto& send, const auto& receive) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int64_t i = 0; i < size(); ++i) {
      if (i == position()) continue;
      sends.push_back(send(i));
      receives.push_back(receive(i));
    }
    communicator_.exchange(sends, receives);
  };
  for (int64_t i = 0; i < size(); ++i) sizes_out[i] = outgoing[i].size();
  with_others([&](int64_t i) { return message_of(rank_at(i), sizes_out[i]); },
              [&](int64_t i) { return message_of(rank_at(i), sizes_in[i]); });
  for (int64_t i = 0; i < size(); ++i) incoming[i].resize(sizes_in[i]);
  with_others([&](int64_t i) { return Message{rank_at(i), outgoing[i]}; },
              [&](int64_t i) { return Message{rank_at(i), incoming[i]}; });
  incoming[position()] = std::move(outgoing[position()]);
  return incoming;
}

std::vector<Bytes> Team::all_gather(const Bytes& own) const {
  return all_to_all(std::vector<Bytes>(size(), own));
}

int64_t Team::most(int64_t own) const {
  for (const Bytes& other : all_gather(encode(own))) own = std::max(own, decode<int64_t>(other));
  return own;
}

void Courier::exchange(std::span<const Parcel> sends, std::span<const Parcel> receives) {
  const int self = communicator_.rank();
  // A device with memory of its own goes through the host.
  std::deque<std::vector<float>> staged;
  const auto message = [&](const Parcel& parcel) -> Message {
    std::span<float> values(parcel.tensor.data(), parcel.tensor.size());
    if (!device_.shares_host_memory()) values = staged.emplace_back(values.size());
    return {parcel.peer, std::as_writable_bytes(values)};
  };

  std::vector<Message> outgoing;
  std::deque<Tensor> own;
  for (const Parcel& parcel : sends) {
    if (parcel.peer == self) {
      own.push_back(parcel.tensor);
      continue;
    }
    outgoing.push_back(message(parcel));
    sent_ += std::ssize(outgoing.back().bytes);
    if (!staged.empty()) device_.download(parcel.tensor, staged.back());
  }
  size_t arrived = staged.size();
  std::vector<Message> incoming;
  for (const Parcel& parcel : receives) {
    if (parcel.peer != self) {
      incoming.push_back(message(parcel));
    } else {
      device_.copy(own.front(), parcel.tensor);
      own.pop_front();
    }
  }
  communicator_.exchange(outgoing, incoming);
  for (const Parcel& parcel : receives) {
    if (parcel.peer != self && !staged.empty()) device_.upload(staged[arrived++], parcel.tensor);
  }
}

int64_t Courier::take_count() { return std::exchange(sent_, 0); }

}  // namespace zerodrift
