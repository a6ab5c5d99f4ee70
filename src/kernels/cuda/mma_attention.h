// What the tensor-core kernels of attention share. Every operand is cut into squares of 64 x 64,
// and a part is 64 of a head's coordinates. Each of a block's four warps has 16 rows of a square's
// outputs.
#pragma once

#include "kernels/cuda/attention.h"
#include "kernels/cuda/panels.h"

namespace zerodrift::gpu {

inline constexpr int kSquare = kPageSize;
inline constexpr int kSlabParts = kHeadSlab / kSquare;
inline constexpr int kSquareStages = 4;
static_assert(kBlockThreads / kWarp * 16 == kSquare);

using Square = Panel<kSquare, kSquare>;
using Strip = Quad[1][kSquare / 8];  // a thread's part of its warp's rows

struct SquareShared {
  QueryStatistics statistics[kSquare];
  Square stages[kSquareStages];
  Square held[2 * kWidestSharedHead / kSquare];  // only as many as bytes() has room for

  static size_t bytes(int64_t squares) {
    return offsetof(SquareShared, held) + squares * sizeof(Square);
  }
};

// Where element e of a Strip's n-th Quad lies in the square.
__device__ inline int strip_row(int e) { return 16 * warp_id() + fragment_row(e); }
__device__ inline int strip_column(int n, int e) { return 8 * n + fragment_column(e); }

// Calls body(n, e) on each element of a Strip, by ascending column within each row.
template <class Body>
__device__ __forceinline__ void for_strip(const Body& body) {
  for_fragments<kSquare / 8, 4>(body);
}

// Continues the chains by a part of the head. The left square's lines are the strip's rows.
template <Along kLeft, Along kRight>
__device__ __forceinline__ void multiply_squares(const Square& left, const Square& right,
                                                 Strip& chains) {
  multiply_panels<kLeft, kRight, kSquare>(left, 16 * warp_id(), right, 0, chains);
}

// A strip rounded to BF16, as the left side of a product whose terms are its columns. Outputs and
// left operands have layouts that fit, so it never leaves the registers.
class StripOperand {
 public:
  __device__ __forceinline__ explicit StripOperand(const Strip& strip) {
    for_fragments<kSquare / 8, 2>([&](int n, int half) {
      steps_[n / 2][0][n % 2 * 2 + half] =
          pack_bfloat16(strip[0][n][2 * half], strip[0][n][2 * half + 1]);
    });
  }

  template <Along kRight>
  __device__ __forceinline__ void multiply(const Square& right, Strip& chains) const {
#pragma unroll
    for (int step = 0; step < kSquare / kMmaDepth; ++step) {
      multiply_step<kRight>(steps_[step], right, 0, step * kMmaDepth, chains);
    }
  }

 private:
  uint32_t steps_[kSquare / kMmaDepth][1][4];
};

// One key head's squares in global memory.
class HeadSquares {
 public:
  __device__ HeadSquares(const CacheView& cache, int64_t kv_head)
      : values_(reinterpret_cast<const uint16_t*>(cache.values(0, kv_head).address)),
        page_elements_(static_cast<int>(cache.shape.page_elements())),
        width_(static_cast<int>(cache.shape.head_dim)) {}

  __device__ int width() const { return width_; }
  __device__ int parts() const { return (width_ + kSquare - 1) / kSquare; }

  // Keys past the first `filled` of a page may never have been written, and arrive as zeros.
  __device__ __forceinline__ void fetch_keys(Square& to, int32_t page, int filled, int part) const {
    const uint16_t* keys =
        values_ + int64_t{page} * page_elements_ + (width_ + part * kSquare) * kSquare;
    to.fetch<kBlockThreads>(width_ - part * kSquare, filled,
                            [&](int c) { return keys + c * kSquare; });
  }

  __device__ __forceinline__ void fetch_values(Square& to, int32_t page, int filled,
                                               int part) const {
    const uint16_t* values = values_ + int64_t{page} * page_elements_ + part * kSquare;
    const auto row = [&](int key) { return values + key * width_; };
    if (width_ % 8 == 0) {
      to.fetch<kBlockThreads>(filled, width_ - part * kSquare, row);
    } else {
      to.fetch_unaligned<kBlockThreads>(filled, width_ - part * kSquare, row);
    }
  }

  // `staged` is a copy of q or dy, with a row for each head.
  __device__ __forceinline__ void fetch_queries(Square& to, const uint16_t* staged,
                                                const Queries& queries, int first, int part) const {
    const auto pitch = static_cast<int>(staged_pitch(width_));
    to.fetch<kBlockThreads>(queries.count() - first, width_ - part * kSquare, [&](int u) {
      return staged + queries.head(first + u) * pitch + part * kSquare;
    });
  }

 private:
  const uint16_t* values_;
  int page_elements_;
  int width_;
};

// A block that walks over the keys of up to 64 queries, which are the rows of its strips.
class MmaQueryBlock : public HeadSquares {
 public:
  __device__ MmaQueryBlock(const AttentionView& attention, const Placed<QueryJob>& placed)
      : HeadSquares(attention.cache, placed.block % attention.cache.shape.kv_heads),
        queries_(attention, placed.job.tile, placed.block % attention.cache.shape.kv_heads),
        slab_(static_cast<int>(placed.block / attention.cache.shape.kv_heads) * kSlabParts),
        first_(placed.job.first) {
    const Range keys = queries_.keys(first_, least(first_ + kSquare, queries_.count()) - 1);
    first_page_ = static_cast<int>(keys.begin / kSquare);
    keys_end_ = static_cast<int>(keys.end);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range own = holds(half) ? queries_.keys(query(half), query(half)) : Range{};
      seen_[half][0] = static_cast<int>(own.begin);
      seen_[half][1] = static_cast<int>(own.end);
    }
  }

  __device__ int first_page() const { return first_page_; }
  __device__ int end_page() const { return (keys_end_ + kSquare - 1) / kSquare; }
  // The parts that this block writes.
  __device__ int slab() const { return slab_; }
  __device__ int slab_parts() const { return least(parts() - slab_, kSlabParts); }

  // A thread has two rows. Past the last query, head() is the last one's.
  __device__ bool holds(int half) const { return query(half) < queries_.count(); }
  __device__ int64_t head(int half) const {
    return queries_.head(least(query(half), queries_.count() - 1));
  }
  __device__ bool sees(int page, int n, int e) const {
    const int position = page * kSquare + strip_column(n, e);
    return seen_[e / 2][0] <= position && position < seen_[e / 2][1];
  }

  __device__ __forceinline__ void hold(Square* to, const uint16_t* staged) const {
    for (int part = 0; part < parts(); ++part)
      fetch_queries(to[part], staged, queries_, first_, part);
  }
  __device__ __forceinline__ void fetch(Square& to, int page, bool keys, int part) const {
    const int filled = keys_end_ - page * kSquare;
    keys ? fetch_keys(to, queries_.page(page), filled, part)
         : fetch_values(to, queries_.page(page), filled, part);
  }

  // Adds one page's chains to the block's outputs: `weights` times the pipeline's next squares.
  template <Along kRight, class P>
  __device__ __forceinline__ void add_page(const StripOperand& weights, P& pipeline,
                                           Strip (&sums)[kSlabParts]) const {
#pragma unroll
    for (int i = 0; i < kSlabParts; ++i) {
      if (i >= slab_parts()) continue;
      Strip chains = {};
      weights.multiply<kRight>(pipeline.next(), chains);
      for_strip([&](int n, int e) { sums[i][0][n][e] += chains[0][n][e]; });
    }
  }

  // To a tensor like q.
  __device__ __forceinline__ void write(const Strip (&sums)[kSlabParts], float* tensor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!holds(half)) continue;
      float* row = tensor + head(half) * width();
      for_fragments<kSlabParts, kSquare / 8>([&](int i, int n) {
        const int c = (slab_ + i) * kSquare + strip_column(n, 0);
        store_pair(sums[i][0][n], half, row + c, width() - c);
      });
    }
  }

 private:
  __device__ int query(int half) const { return first_ + strip_row(2 * half); }

  Queries queries_;
  int slab_;
  int first_;
  int first_page_;
  int keys_end_;
  int seen_[2][2];  // each row's first position, and its end
};

}  // namespace zerodrift::gpu
