#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "kernels/device.h"

namespace zerodrift {

struct TensorMessage {
  int peer = 0;
  Tensor tensor;
};

// Moves tensors between ranks, and counts the bytes that leave this one. Checksums are taken on the
// device, so they cover a GPU's copies to and from its host too.
class TensorTransport {
 public:
  // A device's own memory goes straight to a `cuda_aware` communicator, and otherwise through a
  // pinned buffer.
  TensorTransport(Communicator& communicator, Device& device, bool cuda_aware,
                  Channel channel = Channel::kMain)
      : communicator_(communicator),
        device_(device),
        direct_(cuda_aware || device.shares_host_memory()),
        channel_(channel) {}

  // Tensors that a rank addresses to itself are copied.
  void exchange(std::span<const TensorMessage> sends, std::span<const TensorMessage> receives);

  // The bytes sent since the last call.
  int64_t take_bytes_sent();

 private:
  // Where the communicator finds, or puts, the bytes of each tensor.
  std::vector<std::span<std::byte>> places_for(std::span<const Tensor> tensors);

  Communicator& communicator_;
  Device& device_;
  bool direct_;
  Channel channel_;
  Buffer pinned_;  // kept between calls, since pinning is slow
  int64_t pinned_bytes_ = 0;
  int64_t sent_ = 0;
};

}  // namespace zerodrift
