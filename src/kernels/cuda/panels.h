// BF16 operands on their way from global memory, through shared memory, into tensor cores. Whatever
// lies outside an operand arrives as zeros, which leave a chain as it is.
#pragma once

#include "kernels/cuda/instructions.h"
#include "kernels/cuda/quad.h"
#include "kernels/cuda/tile_grid.h"

namespace zerodrift::gpu {

// A matrix in shared memory. Its 16-byte chunks are swizzled, so that those of any eight
// neighbouring rows at one column lie in different banks.
template <int Rows, int Cols>
class Panel {
 public:
  static_assert(Cols == 32 || Cols % 64 == 0);

  // `column` is a multiple of 8.
  __device__ const uint16_t* at(int row, int column) const { return chunks_[index(row, column)]; }

  // All kThreads of the block start to copy `rows` rows of `cols` elements. row(i) is the address
  // of row i, a multiple of 16.
  template <int kThreads, class Row>
  __device__ __forceinline__ void fetch(int rows, int cols, const Row& row) {
    static_assert(kThreads % kChunks == 0 && Rows * kChunks % kThreads == 0);
    const int thread = opaque(thread_id());
    const int column = thread % kChunks * 8;
    const int bytes = 2 * most(least(cols - column, 8), 0);
#pragma unroll
    for (int first = 0; first < Rows; first += kThreads / kChunks) {
      const int r = first + thread / kChunks;
      copy_async(chunks_[index(r, column)], row(r < rows ? r : 0) + column, r < rows ? bytes : 0);
    }
  }

  // The same for rows at any address, an element at a time.
  template <int kThreads, class Row>
  __device__ void fetch_unaligned(int rows, int cols, const Row& row) {
#pragma unroll 1
    for (int i = thread_id(); i < Rows * Cols; i += kThreads) {
      const int r = i / Cols;
      const int c = i % Cols;
      chunks_[index(r, c)][c % 8] = r < rows && c < cols ? row(r)[c] : 0;
    }
  }

  // The same for values that are computed, in two steps so that all reads are under way at once:
  // convert(read(row, column)) gives eight of them. Neighbouring threads take neighbouring rows.
  template <int kThreads, class Read, class Convert>
  __device__ __forceinline__ void fill(const Read& read, const Convert& convert) {
    static_assert(Rows * kChunks % kThreads == 0);
    const int thread = opaque(thread_id());
    const auto row = [&](int i) { return (thread + i * kThreads) % Rows; };
    const auto column = [&](int i) { return (thread + i * kThreads) / Rows * 8; };
    decltype(read(0, 0)) held[Rows * kChunks / kThreads];
#pragma unroll
    for (int i = 0; i < Rows * kChunks / kThreads; ++i) held[i] = read(row(i), column(i));
#pragma unroll
    for (int i = 0; i < Rows * kChunks / kThreads; ++i) {
      *reinterpret_cast<uint4*>(chunks_[index(row(i), column(i))]) = convert(held[i]);
    }
  }

 private:
  static constexpr int kChunks = Cols / 8;

  __device__ static int index(int row, int column) {
    return row * kChunks + (column / 8 ^ (kChunks == 4 ? row / 2 % 4 : row % 8));
  }

  alignas(16) uint16_t chunks_[Rows * kChunks][8];
};

// A panel of `Lines` by `Depth` terms.
template <Along kAlong, int Lines, int Depth>
using OperandPanel =
    std::conditional_t<kAlong == Along::kTerms, Panel<Lines, Depth>, Panel<Depth, Lines>>;

// Stages that are filled while earlier ones are multiplied. fetch(stage) starts the copies of the
// next, and does nothing after the last.
template <class Stage, int kStages, class Fetch>
class Pipeline {
 public:
  __device__ Pipeline(Stage (&stages)[kStages], const Fetch& fetch)
      : stages_(stages), fetch_(fetch) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) {
      fetch_(stages_[i]);
      commit_copies();
    }
  }

  // Waits for the next stage. The whole block has then left the last one, which is filled again.
  __device__ __forceinline__ const Stage& next() {
    wait_copies<kStages - 2>();
    __syncthreads();
    fetch_(stages_[last_]);
    commit_copies();
    last_ = last_ + 1 == kStages ? 0 : last_ + 1;
    return stages_[last_];
  }

 private:
  Stage* stages_;
  Fetch fetch_;
  int last_ = kStages - 1;
};

// --- Fragments. A Quad is a thread's part of 16 x 8 outputs. ---

// Where element e of this thread's Quad lies in them.
__device__ inline int fragment_row(int e) { return warp_lane() / 4 + e / 2 * 8; }
__device__ inline int fragment_column(int e) { return warp_lane() % 4 * 2 + e % 2; }

// 16 lines by 16 terms. On the left of a product they are one operand; on the right they are two,
// of two registers each.
template <Along kAlong, bool kLeft, class P>
__device__ __forceinline__ void load_fragment(uint32_t (&to)[4], const P& panel, int line,
                                              int term) {
  const int matrix = warp_lane() / 8;
  line += (kLeft ? matrix % 2 : matrix / 2) * 8;
  term += (kLeft ? matrix / 2 : matrix % 2) * 8;
  const int row = warp_lane() % 8;
  load_matrices<kAlong == Along::kLines>(
      to, kAlong == Along::kTerms ? panel.at(line + row, term) : panel.at(term + row, line));
}

// One instruction's terms, for kDown x kAcross fragments whose columns begin at `line` of `right`.
template <Along kRight, class P, int kDown, int kAcross>
__device__ __forceinline__ void multiply_step(const uint32_t (&left)[kDown][4], const P& right,
                                              int line, int term, Quad (&chains)[kDown][kAcross]) {
#pragma unroll
  for (int n = 0; n < kAcross; n += 2) {
    uint32_t b[4];
    load_fragment<kRight, false>(b, right, line + 8 * n, term);
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      mma_sync(chains[m][n].values, left[m], b[0], b[1]);
      mma_sync(chains[m][n + 1].values, left[m], b[2], b[3]);
    }
  }
}

// Continues a warp's chains by the kDepth terms of two panels.
template <Along kLeft, Along kRight, int kDepth, class L, class R, int kDown, int kAcross>
__device__ __forceinline__ void multiply_panels(const L& left, int row, const R& right, int column,
                                                Quad (&chains)[kDown][kAcross]) {
#pragma unroll
  for (int term = 0; term < kDepth; term += kMmaDepth) {
    uint32_t a[kDown][4];
#pragma unroll
    for (int m = 0; m < kDown; ++m) load_fragment<kLeft, true>(a[m], left, row + 16 * m, term);
    multiply_step<kRight>(a, right, column, term, chains);
  }
}

// Calls body(m, n) with constants, so that arrays indexed by them live in registers.
template <int kDown, int kAcross, class Body>
__device__ __forceinline__ void for_fragments(const Body& body) {
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) body(i / kAcross, i % kAcross);
}

// Elements 2 * half and 2 * half + 1 of a fragment are neighbours in memory. These two touch only
// the first `count` of them.
__device__ __forceinline__ void load_pair(Quad& quad, int half, const float* at, int count) {
  quad[2 * half] = count > 0 ? at[0] : 0.0F;
  quad[2 * half + 1] = count > 1 ? at[1] : 0.0F;
}

__device__ __forceinline__ void store_pair(const Quad& quad, int half, float* at, int count) {
  if (count >= 2 && reinterpret_cast<uintptr_t>(at) % sizeof(float2) == 0) {
    return __stwb(reinterpret_cast<float2*>(at), float2{quad[2 * half], quad[2 * half + 1]});
  }
  if (count > 0) at[0] = quad[2 * half];
  if (count > 1) at[1] = quad[2 * half + 1];
}

}  // namespace zerodrift::gpu
