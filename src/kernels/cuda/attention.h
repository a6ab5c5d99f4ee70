// What all the kernels of attention share.
#pragma once

#include <optional>

#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {

// A block writes this many of a head's coordinates. A wider head takes several blocks, each of
// which computes the scores again.
inline constexpr int kHeadSlab = 128;
// The tensor-core and decoding kernels keep whole queries in shared memory.
inline constexpr int kWidestSharedHead = 256;

// A KvCache as a kernel sees it.
struct CacheView {
  explicit CacheView(const KvCache& cache) : pages(cache.pages), shape(cache.shape) {}

  __device__ Elements values(int64_t page, int64_t kv_head) const {
    return pages + (page * shape.page_elements() + 2 * kv_head * shape.head_dim * kPageSize);
  }
  __device__ Elements keys(int64_t page, int64_t kv_head) const {
    return values(page, kv_head) + shape.head_dim * kPageSize;
  }

  Elements pages;
  HeadShape shape;
};

// An Attention likewise. The tiles' page tables are on the GPU.
struct AttentionView {
  const float* q;
  CacheView cache;
  const QueryTile* tiles;
  float scale;
  int64_t window;
  float* y;
  float* softmax;
};

// The queries of one tile that share a key head, by position and then by head.
class Queries {
 public:
  __device__ Queries(const AttentionView& attention, int64_t tile, int64_t kv_head)
      : tile_(attention.tiles[tile]),
        window_(attention.window),
        kv_head_(static_cast<int>(kv_head)),
        heads_(static_cast<int>(attention.cache.shape.heads)),
        group_(heads_ / static_cast<int>(attention.cache.shape.kv_heads)) {}

  __device__ int count() const { return static_cast<int>(tile_.rows.size()) * group_; }
  __device__ int kv_head() const { return kv_head_; }
  __device__ int32_t page(int64_t index) const { return tile_.pages[index]; }

  // Where query u stands among all heads of all rows.
  __device__ int64_t head(int u) const {
    return (tile_.rows.begin + u / group_) * heads_ + kv_head_ * group_ + u % group_;
  }

  // The positions that any of queries `first` to `last` sees.
  __device__ Range keys(int first, int last) const {
    const int64_t earliest = window_ > 0 ? tile_.position + first / group_ - window_ + 1 : 0;
    return {most(earliest, 0), tile_.position + last / group_ + 1};
  }

  // The queries that see a position.
  __device__ Range viewers(int64_t position) const {
    const int64_t row = position - tile_.position;
    return {row * group_,
            window_ > 0 ? (row + least(window_, int64_t{1} << 32)) * group_ : count()};
  }

 private:
  QueryTile tile_;
  int64_t window_;
  int kv_head_;
  int heads_;
  int group_;
};

// The work of a block that walks over the keys of some queries.
struct QueryJob {
  int32_t tile;
  int32_t first;  // query
};

struct AttentionGradientsView {
  const float* dy;
  float* means;  // <dy, y> for each head of each row
  float* dq;
  float* dk;
  float* dv;
};

// What the backward pass needs of one query's softmax.
struct QueryStatistics {
  float maximum;
  float inverse_sum;
  float mean;

  __device__ static QueryStatistics of(const AttentionView& attention,
                                       const AttentionGradientsView& grads, int64_t head) {
    return {attention.softmax[2 * head], attention.softmax[2 * head + 1], grads.means[head]};
  }

  // Turns <q, key> into the key's probability, and <dy, value> into the gradient of <q, key>.
  __device__ void differentiate(float scale, float& score, float& slope) const {
    score = math::exp(score * scale - maximum) * inverse_sum;
    slope = score * (slope - mean) * scale;
  }
};

// Some of an Attention's tiles, and their page tables, copied to the GPU for one call.
class AttentionCall {
 public:
  AttentionCall(const Attention& attention, std::span<const QueryTile> tiles);

  const Attention& attention() const { return attention_; }
  AttentionView view() const;
  // A job for every so many queries of a tile that share a key head.
  JobList<QueryJob> query_jobs(int queries) const;
  // The blocks of a job: one for each key head and slab.
  int64_t blocks_per_job(int slab = kHeadSlab) const;

 private:
  const Attention& attention_;
  std::span<const QueryTile> host_tiles_;
  std::optional<Array<int32_t>> pages_;
  std::optional<Array<QueryTile>> tiles_;
};

void attend_by_fma(const AttentionCall& call, Precision precision);
void attend_by_mma(Device& device, const AttentionCall& call, Precision precision);
// For tiles of one row, and heads whose width is a multiple of 8.
void attend_decoding(const AttentionCall& call, Arithmetic arithmetic, Precision precision);

void attend_backward_by_fma(const AttentionCall& call, std::span<const KeySpan> spans,
                            const AttentionGradientsView& grads);
void attend_backward_by_mma(Device& device, const AttentionCall& call,
                            const AttentionGradients& tensors, const AttentionGradientsView& grads);

}  // namespace zerodrift::gpu
