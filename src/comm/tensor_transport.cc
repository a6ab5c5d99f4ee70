#include "comm/tensor_transport.h"

#include <deque>
#include <utility>

#include "comm/checked_exchange.h"

namespace zerodrift {

std::vector<std::span<std::byte>> TensorTransport::places_for(std::span<const Tensor> tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += direct_ ? 0 : tensor.bytes();
  if (bytes > pinned_bytes_) {
    pinned_ = nullptr;
    pinned_bytes_ = 0;
    pinned_ = device_.allocate_pinned(bytes);
    pinned_bytes_ = bytes;
  }
  std::vector<std::span<std::byte>> places;
  int64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    places.emplace_back(direct_ ? tensor.address() : pinned_.get() + offset, tensor.bytes());
    offset += tensor.bytes();
  }
  return places;
}

void TensorTransport::exchange(std::span<const TensorMessage> sends,
                               std::span<const TensorMessage> receives) {
  const int self = communicator_.rank();
  std::deque<Tensor> own;
  std::vector<Tensor> tensors;                 // those that leave, and then those that arrive
  std::vector<std::pair<int, size_t>> routes;  // each send's peer and tensor
  for (const auto& [peer, tensor] : sends) {
    if (peer == self) own.push_back(tensor);
    if (peer == self || tensor.size() == 0) continue;
    // One that goes to several ranks in a row is staged and hashed once.
    const bool again = !tensors.empty() && tensors.back().address() == tensor.address() &&
                       tensors.back().bytes() == tensor.bytes();
    if (!again) tensors.push_back(tensor);
    routes.emplace_back(peer, tensors.size() - 1);
    sent_ += tensor.bytes();
  }
  const size_t leaving = tensors.size();
  std::vector<Message> incoming;
  for (const auto& [peer, tensor] : receives) {
    if (peer == self) {
      device_.copy(own.front(), tensor);
      own.pop_front();
    } else if (tensor.size() > 0) {
      tensors.push_back(tensor);
      incoming.push_back({peer});
    }
  }
  if (tensors.empty()) return;

  const std::vector<std::span<std::byte>> places = places_for(tensors);
  const std::vector<Digest> digests = device_.digests(std::span(tensors).first(leaving));
  for (size_t i = 0; i < leaving && !direct_; ++i) device_.download_bytes(tensors[i], places[i]);
  for (size_t i = 0; i < incoming.size(); ++i) incoming[i].bytes = places[leaving + i];
  std::vector<Message> outgoing;
  Checksums checksums;
  for (const auto& [peer, index] : routes) {
    outgoing.push_back({peer, places[index]});
    checksums.of_sends.push_back(digests[index]);
  }
  // The digests wait for the uploads, so the pinned buffer is free again when they return.
  checksums.of_receives = [&] {
    for (size_t i = leaving; i < tensors.size() && !direct_; ++i) {
      device_.upload_bytes(places[i], tensors[i]);
    }
    return device_.digests(std::span(tensors).subspan(leaving));
  };
  // MPI does not wait for queued kernels, which may still use the memory that it will write.
  device_.synchronize();
  checked_exchange(communicator_, channel_, outgoing, incoming, checksums);
}

int64_t TensorTransport::take_bytes_sent() { return std::exchange(sent_, 0); }

}  // namespace zerodrift
