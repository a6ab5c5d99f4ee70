// Weights in host memory, on their way from a file to a device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tensor/coding.h"

namespace zerodrift {

void widen_bfloat16(std::span<const uint16_t> from, std::span<float> to);
bool all_finite(std::span<const float> values);

// Consecutive weights, beginning with a group.
struct QuantizedValues {
  Coding coding;
  std::vector<uint8_t> codes;  // of 4 bits, two to a byte with the first in its low half
  std::vector<float> scales;   // one for each group

  // The weights from `first` on.
  void dequantize(int64_t first, std::span<float> out) const;
};

// The weights that share a scale in bitsandbytes' NF4, counted through a whole matrix.
inline constexpr int64_t kNf4Block = 64;

// As bitsandbytes does it: a block's scale is its largest magnitude, and each weight over that
// takes the nearest level. `values` are finite and begin with a block; `group` divides a block.
QuantizedValues quantize_nf4(std::span<const float> values, int32_t group);

}  // namespace zerodrift
