// The core of the portable matmuls: a block runs one chain for each output of a tile. Operands pass
// through shared memory in two stages, one being filled while the other is multiplied, and the
// chains stay in registers. Every output belongs to one thread, so the tile's shape cannot change a
// bit.
#pragma once

#include "kernels/cuda/quad.h"
#include "kernels/cuda/tile_grid.h"

namespace zerodrift::gpu {

// Four warps, two by two, each with 4 x 8 threads. A thread's rows and columns come in fours that
// interleave with its neighbours', so a warp reads shared memory without bank conflicts.
template <int Side, int Depth, int Residents>
struct Tiling {
  static constexpr int kSide = Side;
  static constexpr int kDepth = Depth;          // terms in a stage
  static constexpr int kResidents = Residents;  // blocks that share a multiprocessor's registers
  static constexpr int kRowQuads = Side / 32;
  static constexpr int kColumnQuads = Side / 64;
  static constexpr int kQuads = 4 * kRowQuads * kColumnQuads;  // of outputs, in a thread

  // Where this thread's i-th four rows or columns begin.
  __device__ static int rows_at(int i) {
    return thread_id() / 64 * (Side / 2) + thread_id() / 8 % 4 * 4 + 16 * i;
  }
  __device__ static int columns_at(int i) {
    return thread_id() / kWarp % 2 * (Side / 2) + thread_id() % 8 * 4 + 32 * i;
  }

  // Where its q-th quad of outputs lies.
  __device__ static int row(int q) { return rows_at(q / kColumnQuads / 4) + q / kColumnQuads % 4; }
  __device__ static int column(int q) { return columns_at(q % kColumnQuads); }

  // [term][row or column]. The spare quad staggers the banks for transposing writes.
  using Panel = Quad[Depth][Side / 4 + 1];

  struct Shared {
    Panel left[2];
    Panel right[2];
    Quad sums[kQuads][kBlockThreads];  // of finished chains; a thread touches only its own
  };
};

using LargeTile = Tiling<128, 8, 2>;
using SmallTile = Tiling<64, 16, 3>;

// A block's tile, and this thread's quads of it in any matrix of the grid's shape.
template <class T>
struct Tile : TilePlace<T::kSide, T::kSide> {
  __device__ Tile(TileGrid grid, int64_t index) : TilePlace<T::kSide, T::kSide>(grid, index) {}

  __device__ int left(int q) const { return this->columns - T::column(q); }
  __device__ bool holds(int q) const { return T::row(q) < this->rows && left(q) > 0; }

  __device__ Quad read(const float* matrix, int q) const {
    return holds(q) ? load(matrix + this->offset(T::row(q), T::column(q)), left(q)) : Quad{};
  }

  __device__ void write(const Quad& quad, float* matrix, int q) const {
    if (holds(q)) store(quad, matrix + this->offset(T::row(q), T::column(q)), left(q));
  }
};

// One side of a chain's products, on its way from global memory through registers into a panel.
template <class T, class Element, Along kAlong>
class Operand {
 public:
  // `origin` is term 0 of line 0, and `stride` belongs to the index that is not contiguous.
  __device__ Operand(const Element* origin, int64_t stride, int lines)
      : origin_(origin),
        stride_(static_cast<int>(stride)),
        lines_(lines),
        aligned_(starts_quad(origin) && stride % 4 == 0) {}

  // Whether the stage that begins at `first` can be read in whole quads.
  __device__ bool is_regular(int first, int terms) const {
    return aligned_ && first + T::kDepth <= terms;
  }

  // Starts to read a regular stage. Lines past the end repeat line 0; their outputs are dropped.
  __device__ void fetch(int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held_[i] = read_raw(at(first + term(i), line(i) < lines_ ? line(i) : 0));
    }
  }

  __device__ void deliver(typename T::Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Quad quad = widen(held_[i]);
      if constexpr (kAlong == Along::kLines) {
        panel[term(i)][line(i) / 4] = quad;
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e) panel[term(i) + e][line(i) / 4][line(i) % 4] = quad[e];
      }
    }
  }

  // Any other stage goes one value at a time.
  __device__ void copy(int first, int terms, float padding, typename T::Panel& panel) const {
#pragma unroll 4
    for (int i = thread_id(); i < T::kDepth * T::kSide; i += kBlockThreads) {
      const int k = kAlong == Along::kLines ? i / T::kSide : i % T::kDepth;
      const int j = kAlong == Along::kLines ? i % T::kSide : i / T::kDepth;
      panel[k][j / 4][j % 4] = first + k < terms && j < lines_ ? widen(*at(first + k, j)) : padding;
    }
  }

 private:
  static constexpr int kHeld = T::kDepth * T::kSide / 4 / kBlockThreads;

  // Where this thread's i-th quad begins. Along terms, two threads share each 32-byte sector.
  __device__ static int term(int i) {
    const int quad = thread_id() + i * kBlockThreads;
    return kAlong == Along::kLines ? quad / (T::kSide / 4)
                                   : quad / (2 * T::kSide) * 8 + quad % 2 * 4;
  }
  __device__ static int line(int i) {
    const int quad = thread_id() + i * kBlockThreads;
    return kAlong == Along::kLines ? quad % (T::kSide / 4) * 4 : quad / 2 % T::kSide;
  }

  __device__ const Element* at(int k, int j) const {
    return kAlong == Along::kLines ? origin_ + int64_t{k} * stride_ + j
                                   : origin_ + int64_t{j} * stride_ + k;
  }

  const Element* origin_;
  int stride_;
  int lines_;
  bool aligned_;
  decltype(read_raw(origin_)) held_[kHeld] = {};
};

template <class T>
__device__ __forceinline__ void multiply_stage(const typename T::Panel& left,
                                               const typename T::Panel& right,
                                               Quad (&chains)[T::kQuads]) {
#pragma unroll
  for (int k = 0; k < T::kDepth; ++k) {
    Quad a[T::kRowQuads];
    Quad b[T::kColumnQuads];
#pragma unroll
    for (int i = 0; i < T::kRowQuads; ++i) a[i] = left[k][T::rows_at(0) / 4 + 4 * i];
#pragma unroll
    for (int i = 0; i < T::kColumnQuads; ++i) b[i] = right[k][T::columns_at(0) / 4 + 8 * i];
#pragma unroll
    for (int q = 0; q < T::kQuads; ++q) {
      const int row = q / T::kColumnQuads;
      chains[q] = fma(a[row / 4][row % 4], b[q % T::kColumnQuads], chains[q]);
    }
  }
}

// Continues each of the thread's chains by `terms` products, in ascending order. The last stage is
// padded with (-0) * (+0), which leaves every sum as it is.
template <class T, class Left, class Right>
__device__ __forceinline__ void run_chains(Left left, Right right, int terms,
                                           typename T::Shared& shared, Quad (&chains)[T::kQuads]) {
  int stage = 0;
  // The first round only fills a stage, and the last only multiplies one.
  for (int next = 0; next < terms + T::kDepth; next += T::kDepth, stage ^= 1) {
    const bool regular = left.is_regular(next, terms) && right.is_regular(next, terms);
    if (regular) {
      left.fetch(next);
      right.fetch(next);
    }
    if (next > 0) multiply_stage<T>(shared.left[stage ^ 1], shared.right[stage ^ 1], chains);
    if (regular) {
      left.deliver(shared.left[stage]);
      right.deliver(shared.right[stage]);
    } else if (next < terms) {
      left.copy(next, terms, kNothing, shared.left[stage]);
      right.copy(next, terms, 0.0F, shared.right[stage]);
    }
    __syncthreads();
  }
}

}  // namespace zerodrift::gpu
