// The small product that all of attention is made of. A patch is 32 x 64 outputs, and a thread has
// 4 x 4 of them; a step adds up to 64 terms to each output's chain.
#pragma once

#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {

inline constexpr int kPatchRows = 32;
inline constexpr int kPatchColumns = 64;
inline constexpr int kPatchTerms = 64;
static_assert(kPatchColumns == kPageSize && kPatchTerms == kPageSize);

// This thread's outputs. A team has four whole rows.
using Patch = Quad[4];
__device__ inline int patch_row() { return thread_id() / kTeam * 4; }
__device__ inline int patch_column() { return lane_id() * 4; }

// [term][row or column]. The spare quad staggers the banks.
template <int kWidth>
using PatchPanel = Quad[kPatchTerms][kWidth / 4 + 1];
using RowPanel = PatchPanel<kPatchRows>;
using ColumnPanel = PatchPanel<kPatchColumns>;

// Part of a matrix in global memory: `count` lines of `length` values, where line(i) is the
// address of line i.
template <class Line>
struct Lines {
  Line line;
  int count;
  int length;

  // Outside the matrix, zeros. They only reach outputs that are dropped.
  __device__ Quad quad(int i, int at) const {
    return i < count && at < length ? load(line(i) + at, length - at) : Quad{};
  }
};

template <class Line>
__device__ Lines<Line> lines(const Line& line, int64_t count, int64_t length) {
  return {line, static_cast<int>(least(count, kPatchTerms)),
          static_cast<int>(least(length, kPatchTerms))};
}

// Fills a panel from a matrix with one line for each term.
template <size_t kPitch, class Line>
__device__ void fill(Quad (&panel)[kPatchTerms][kPitch], const Lines<Line>& terms) {
  constexpr int kQuads = kPitch - 1;
#pragma unroll 4
  for (int i = thread_id(); i < terms.count * kQuads; i += kBlockThreads) {
    panel[i / kQuads][i % kQuads] = terms.quad(i / kQuads, i % kQuads * 4);
  }
}

// Fills a panel from a matrix whose lines run along the terms. Two threads share each sector.
template <size_t kPitch, class Line>
__device__ void fill_transposed(Quad (&panel)[kPatchTerms][kPitch], const Lines<Line>& from) {
  constexpr int kWidth = 4 * (kPitch - 1);
#pragma unroll 4
  for (int i = thread_id(); i < (from.length + 7) / 8 * 2 * kWidth; i += kBlockThreads) {
    const int line = i / 2 % kWidth;
    const int term = i / (2 * kWidth) * 8 + i % 2 * 4;
    const Quad quad = from.quad(line, term);
#pragma unroll
    for (int e = 0; e < 4; ++e) panel[term + e][line / 4][line % 4] = quad[e];
  }
}

// Makes a patch's columns the terms of a later product with the same rows.
__device__ inline void fill(RowPanel& panel, const Patch& patch) {
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    panel[patch_column() + e][patch_row() / 4] = {
        {patch[0][e], patch[1][e], patch[2][e], patch[3][e]}};
  }
}

// The terms that each of a thread's rows takes. The others are selected out: what they would be
// multiplied with need not be finite.
struct Mask {
  int begin[4];
  int end[4];

  // terms(row) may reach past [0, count).
  template <class Terms>
  __device__ Mask(int count, const Terms& terms) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Range range = terms(patch_row() + r);
      begin[r] = static_cast<int>(most(least(range.begin, count), 0));
      end[r] = static_cast<int>(most(least(range.end, count), 0));
    }
  }

  __device__ bool has(int r, int term) const { return begin[r] <= term && term < end[r]; }
};

__device__ inline void multiply(const RowPanel& left, const ColumnPanel& right, int begin, int end,
                                Patch& chains) {
#pragma unroll 8
  for (int k = begin; k < end; ++k) {
    const Quad a = left[k][patch_row() / 4];
    const Quad b = right[k][lane_id()];
#pragma unroll
    for (int r = 0; r < 4; ++r) chains[r] = fma(a[r], b, chains[r]);
  }
}

__device__ inline void multiply(const RowPanel& left, const ColumnPanel& right, const Mask& mask,
                                Patch& chains) {
  int first = kPatchTerms;
  int last = 0;
  bool same = true;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    first = least(first, mask.begin[r]);
    last = most(last, mask.end[r]);
    same = same && mask.begin[r] == mask.begin[0] && mask.end[r] == mask.end[0];
  }
  if (same) return multiply(left, right, first, last, chains);
  for (int k = first; k < last; ++k) {
    const Quad a = left[k][patch_row() / 4];
    const Quad b = right[k][lane_id()];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (mask.has(r, k)) chains[r] = fma(a[r], b, chains[r]);
    }
  }
}

}  // namespace zerodrift::gpu
