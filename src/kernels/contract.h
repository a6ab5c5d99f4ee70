// The constants that fix the order of every sum; docs/arithmetic.md states the rules. A change to
// any of them, or to any kernel's rounding, changes trained weights and raises the version.
#pragma once

#include <array>
#include <cstdint>

namespace zerodrift {

inline constexpr int kNumericsVersion = 1;

// How a chain of products is summed. A device is made for one, and a run records it. kPortable is
// FP32 fused multiply-adds, which every device has. The others are BF16 tensor cores: see mma.h.
enum class Arithmetic : uint8_t { kPortable, kAmpere, kHopper };

// A matmul's sum is cut into chains of this many products, which are added in order.
inline constexpr int64_t kChainLength = 256;

// The products in one tensor-core instruction. A chain on tensor cores can pause only between two.
inline constexpr int64_t kMmaDepth = 16;

// A row sum is cut into blocks, and a block's terms are dealt to lanes in turn.
inline constexpr int64_t kRowBlock = 1024;
inline constexpr int64_t kRowLanes = 16;

// Positions in a page of keys, which is also one chain of attention's sums over keys.
inline constexpr int64_t kPageSize = 64;

// Query positions in one chain of the key and value gradients. Micro-batches split between tiles.
inline constexpr int64_t kQueryTile = 32;

// Elements in one leaf of a weights digest or of a norm over all weights.
inline constexpr int64_t kLeafSize = 16384;

// The fixed tree that ends a block of a row sum.
inline float fold_lanes(std::array<float, kRowLanes> lanes) {
  for (size_t half = kRowLanes / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

}  // namespace zerodrift
