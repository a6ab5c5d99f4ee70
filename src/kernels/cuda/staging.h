#pragma once

#include <map>
#include <span>
#include <tuple>

#include "kernels/device.h"

namespace zerodrift::gpu {

// BF16 copies of FP32 tensors, made in one launch, with rows of staged_pitch(). Tensor-core kernels
// read an operand many times, and can then copy it to shared memory without touching it.
class Staging {
 public:
  // A tensor may be absent, or appear twice.
  Staging(Device& device, std::span<const Tensor> tensors);

  // Null for an absent tensor.
  const uint16_t* of(const Tensor& tensor) const;

 private:
  using Key = std::tuple<const float*, int64_t, int64_t>;
  static Key key_of(const Tensor& tensor) { return {tensor.data(), tensor.rows(), tensor.cols()}; }

  std::map<Key, int64_t> offsets_;
  Buffer buffer_;
};

}  // namespace zerodrift::gpu
