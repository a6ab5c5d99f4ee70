// A team is half a warp, with one thread for each lane of a row sum. All of a team call these
// functions together, and all get the result.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/scalar.h"

namespace zerodrift::gpu {

inline constexpr int kTeam = kRowLanes;
static_assert(2 * kTeam == kWarp);

__device__ inline int lane_id() { return thread_id() % kTeam; }

// A grid with a team for each of `count` items, and this team's item. It may be past the end.
inline Grid team_each(int64_t count) { return thread_each(count * kTeam); }
__device__ inline int64_t team_item_id() { return item_id() / kTeam; }

__device__ inline unsigned team_mask() { return 0xFFFFU << (thread_id() & kTeam); }

// With addition this is the tree of fold_lanes(), since a + b has the bits of b + a.
template <class T, class Join>
__device__ T team_fold(T value, const Join& join) {
#pragma unroll
  for (int half = kTeam / 2; half > 0; half /= 2) {
    value = join(value, __shfl_xor_sync(team_mask(), value, half));
  }
  return value;
}

template <class T>
__device__ T team_sum(T value) {
  return team_fold(value, [](T a, T b) { return a + b; });
}

// A NaN in `b` loses, so a search that starts from a number never holds one.
struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

// Among four neighbouring threads. The whole warp calls it.
__device__ inline float largest_of_four(float value) {
  value = Larger()(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return Larger()(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

// One block of a row sum.
template <class Term>
__device__ float block_sum(Range block, const Term& term) {
  float lane = 0;
#pragma unroll 4
  for (int64_t i = block.begin + lane_id(); i < block.end; i += kTeam) lane += term(i);
  return team_sum(lane);
}

// As scalar::row_sum() and scalar::row_max() over [0, count).
template <class Term>
__device__ double row_sum(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t block = 0; block * kRowBlock < count; ++block) {
    total += block_sum(piece(block, kRowBlock, count), term);
  }
  return total;
}

__device__ inline float row_max(const float* values, int64_t count) {
  float best = -math::kInfinity;
  for (int64_t i = lane_id(); i < count; i += kTeam) best = Larger()(best, values[i]);
  return team_fold(best, Larger()) + 0.0F;
}

__device__ inline double dot(const float* a, const float* b, int64_t count) {
  return row_sum(count, [=](int64_t i) { return a[i] * b[i]; });
}

}  // namespace zerodrift::gpu
