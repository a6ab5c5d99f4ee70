// What the portable forward and backward kernels of attention share.
#pragma once

#include "kernels/cuda/attention.h"
#include "kernels/cuda/patch.h"

namespace zerodrift::gpu {

inline constexpr int kHeadPatches = 2;
static_assert(kHeadPatches * kPatchColumns == kHeadSlab);

struct PatchPanels {
  RowPanel rows;
  ColumnPanel columns;
};

// A patch of sums over a head's coordinates, each a single chain. fill_both(c) fills the panels
// with the coordinates from c on. Only the first `rows` rows are needed.
template <class Fill>
__device__ __forceinline__ void sum_over_head(PatchPanels& panels, int64_t width, int rows,
                                              Patch& sums, const Fill& fill_both) {
  for (int c = 0; c < width; c += kPatchTerms) {
    __syncthreads();
    fill_both(c);
    __syncthreads();
    if (patch_row() >= rows) continue;
    multiply(panels.rows, panels.columns, 0, static_cast<int>(least(width - c, kPatchTerms)), sums);
  }
}

// A block that walks over the keys of up to 32 queries.
class QueryBlock {
 public:
  __device__ QueryBlock(const AttentionView& attention, const Placed<QueryJob>& placed)
      : cache_(attention.cache),
        queries_(attention, placed.job.tile, placed.block % cache_.shape.kv_heads),
        slab_(static_cast<int>(placed.block / cache_.shape.kv_heads) * kHeadSlab),
        first_(placed.job.first),
        count_(least(queries_.count() - first_, kPatchRows)),
        keys_(queries_.keys(first_, first_ + count_ - 1)) {}

  __device__ int width() const { return static_cast<int>(cache_.shape.head_dim); }
  __device__ int count() const { return count_; }
  __device__ Range pages() const {
    return {keys_.begin / kPageSize, ceil_div(keys_.end, kPageSize)};
  }

  // The first coordinate of this block's i-th patch of outputs.
  __device__ int coordinate(int i) const { return slab_ + i * kPatchColumns; }

  // Of this thread's r-th query. Past the last one, the last.
  __device__ int64_t head(int r) const {
    return queries_.head(first_ + least(patch_row() + r, count_ - 1));
  }

  __device__ Mask mask(int64_t page) const {
    return Mask(kPageSize, [&](int row) {
      if (row >= count_) return Range{};
      return queries_.keys(first_ + row, first_ + row).shifted(-page * kPageSize);
    });
  }

  // These three begin at coordinate c. A line is a query, a coordinate of all keys, or a value.
  __device__ auto of(const float* tensor, int c) const {
    return lines([=, this](int i) { return tensor + queries_.head(first_ + i) * width() + c; },
                 count_, width() - c);
  }
  __device__ auto keys(int64_t page, int c) const {
    const Elements start = cache_.keys(queries_.page(page), queries_.kv_head()) + c * kPageSize;
    return lines([=](int i) { return start + i * kPageSize; }, width() - c, filled(page));
  }
  __device__ auto values(int64_t page, int c) const {
    const Elements start = cache_.values(queries_.page(page), queries_.kv_head()) + c;
    return lines([start, pitch = width()](int i) { return start + i * pitch; }, filled(page),
                 width() - c);
  }

  // Unscaled, with a row for each query and a column for each key of the page.
  __device__ void scores(const float* q, int64_t page, PatchPanels& panels, Patch& sums) const {
    sum_over_head(panels, width(), count_, sums, [&](int c) {
      fill_transposed(panels.rows, of(q, c));
      fill(panels.columns, keys(page, c));
    });
  }

  // Writes this thread's part of row r of a patch that begins at coordinate c.
  __device__ void write(const Quad& quad, float* tensor, int r, int c) const {
    const int at = c + patch_column();
    if (patch_row() + r < count_ && at < width()) {
      store(quad, tensor + head(r) * width() + at, width() - at);
    }
  }

 private:
  __device__ int64_t filled(int64_t page) const { return keys_.end - page * kPageSize; }

  CacheView cache_;
  Queries queries_;
  int slab_;
  int first_;
  int count_;
  Range keys_;
};

// Adds to `sums` one page's chains over its keys: `weights` times what fill_columns(c) provides.
template <class Fill>
__device__ __forceinline__ void add_page(const QueryBlock& block, const RowPanel& weights,
                                         const Mask& mask, ColumnPanel& columns,
                                         Patch (&sums)[kHeadPatches], const Fill& fill_columns) {
#pragma unroll
  for (int i = 0; i < kHeadPatches; ++i) {
    if (block.coordinate(i) >= block.width()) continue;
    __syncthreads();
    fill_columns(block.coordinate(i));
    __syncthreads();
    Patch chains = {};
    multiply(weights, columns, mask, chains);
#pragma unroll
    for (int r = 0; r < 4; ++r) sums[i][r] = sums[i][r] + chains[r];
  }
}

}  // namespace zerodrift::gpu
