// The tiles of the tensor-core matmuls. A thread holds both the open chain and the sum of the
// finished ones in registers, so a tile is half as large as one with a single accumulator can be.
#pragma once

#include "kernels/cuda/panels.h"

namespace zerodrift::gpu {

// A warp has Down x Across fragments. `Ways` chains of one sum run side by side, on warps of their
// own.
template <int Rows, int Columns, int Down, int Across, int Ways, int Stages, int Residents>
struct MmaTiling {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kDown = Down;
  static constexpr int kAcross = Across;
  static constexpr int kWays = Ways;
  static constexpr int kDepth = Ways == 1 ? 64 : 32;  // terms of a chain in a stage
  static constexpr int kStages = Stages;
  static constexpr int kResidents = Residents;  // blocks that share a multiprocessor's registers
  static constexpr int kWarpsAcross = Columns / (8 * Across);
  static constexpr int kWarps = Rows / (16 * Down) * kWarpsAcross;  // of one way
  static constexpr int kThreads = kWarp * kWarps * Ways;

  using Sums = Quad[Down][Across];

  // This warp's.
  __device__ static int way() { return Ways == 1 ? 0 : warp_id() / kWarps; }
  __device__ static int row() { return warp_id() % kWarps / kWarpsAcross * 16 * Down; }
  __device__ static int column() { return warp_id() % kWarpsAcross * 8 * Across; }

  template <class Body>
  __device__ __forceinline__ static void each(const Body& body) {
    for_fragments<Down, Across>(body);
  }
};

using LargeMma = MmaTiling<128, 128, 4, 4, 1, 3, 1>;
using SmallMma = MmaTiling<64, 64, 2, 4, 1, 3, 2>;
using ThinMma = MmaTiling<16, 64, 1, 2, 1, 4, 4>;   // for experts with a few rows each
using SplitMma = MmaTiling<32, 32, 2, 4, 4, 4, 2>;  // for outputs too few to fill the GPU

// A block's tile, and this thread's fragments of it in any matrix of the grid's shape.
template <class T>
struct MmaTile : TilePlace<T::kRows, T::kColumns> {
  __device__ MmaTile(TileGrid grid, int64_t index)
      : TilePlace<T::kRows, T::kColumns>(grid, index) {}

  __device__ __forceinline__ void read(typename T::Sums& sums, const float* matrix) const {
    for_pairs([&](int m, int n, int half, int64_t at, int count) {
      load_pair(sums[m][n], half, matrix + at, count);
    });
  }

  __device__ __forceinline__ void write(const typename T::Sums& sums, float* matrix) const {
    for_pairs([&](int m, int n, int half, int64_t at, int count) {
      store_pair(sums[m][n], half, matrix + at, count);
    });
  }

 private:
  // `count` is the number of elements from the pair to the end of the tile's row.
  template <class Body>
  __device__ __forceinline__ void for_pairs(const Body& body) const {
    const int top = opaque(T::row() + fragment_row(0));
    const int first = opaque(T::column() + fragment_column(0));
    for_fragments<T::kDown, 2>([&](int m, int half) {
      const int r = top + 16 * m + 8 * half;
      const int count = r < this->rows ? this->columns - first : 0;
      const int64_t at = this->offset(r, first);
#pragma unroll
      for (int n = 0; n < T::kAcross; ++n) body(m, n, half, at + 8 * n, count - 8 * n);
    });
  }
};

}  // namespace zerodrift::gpu
