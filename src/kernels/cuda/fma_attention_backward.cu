// Attention's backward pass in the portable arithmetic.
#include "kernels/cuda/fma_attention.h"

namespace zerodrift::gpu {
namespace {

struct QueryShared {
  PatchPanels panels;
  RowPanel slopes;
};

__global__ void __launch_bounds__(kBlockThreads, 2)
    query_gradient_kernel(JobTable<QueryJob> jobs, AttentionView attention,
                          AttentionGradientsView grads) {
  const QueryBlock block(attention, jobs.find());
  QueryShared& shared = shared_memory<QueryShared>();
  PatchPanels& panels = shared.panels;
  Patch sums[kHeadPatches] = {};
  for (int64_t page = block.pages().begin; page < block.pages().end; ++page) {
    Patch scores = {};
    Patch slopes = {};
    block.scores(attention.q, page, panels, scores);
    sum_over_head(panels, block.width(), block.count(), slopes, [&](int c) {
      fill_transposed(panels.rows, block.of(grads.dy, c));
      fill_transposed(panels.columns, block.values(page, c));
    });
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const auto statistics = QueryStatistics::of(attention, grads, block.head(r));
#pragma unroll
      for (int e = 0; e < 4; ++e)
        statistics.differentiate(attention.scale, scores[r][e], slopes[r][e]);
    }
    fill(shared.slopes, slopes);
    add_page(block, shared.slopes, block.mask(page), panels.columns, sums,
             [&](int c) { fill_transposed(panels.columns, block.keys(page, c)); });
  }
#pragma unroll
  for (int i = 0; i < 4 * kHeadPatches; ++i) {
    block.write(sums[i / 4][i % 4], grads.dq, i % 4, block.coordinate(i / 4));
  }
}

struct KeyShared {
  PatchPanels panels;
  RowPanel slopes;
  RowPanel probabilities;
  Quad chains[2 * kHeadPatches][4][kBlockThreads];  // a thread touches only its own
};

// One tile's chains for up to 32 keys of a page: the rows of a patch.
class KeyChains {
 public:
  __device__ KeyChains(const AttentionView& attention, const AttentionGradientsView& grads,
                       const KeySpan& span, int slab)
      : attention_(attention), grads_(grads), span_(span), slab_(slab) {
    for (int i = 0; i < 8 * kHeadPatches; ++i) chain(i / 4, i % 4) = {};
  }

  // Continues them with up to 64 queries from `first` on.
  __device__ __forceinline__ void add(const Queries& queries, int first) const {
    KeyShared& shared = shared_memory<KeyShared>();
    const int count = least(queries.count() - first, kPatchColumns);
    if (queries.keys(first, first + count - 1).within(span_.positions).empty()) return;
    const auto of = [&](const float* tensor, int c) {
      return lines([&, tensor, c](int i) { return tensor + queries.head(first + i) * width() + c; },
                   count, width() - c);
    };
    const int32_t page = queries.page(span_.positions.begin / kPageSize);
    const int64_t offset = span_.positions.begin % kPageSize;
    const Elements keys = attention_.cache.keys(page, queries.kv_head()) + offset;
    const Elements values = attention_.cache.values(page, queries.kv_head()) + offset * width();
    PatchPanels& panels = shared.panels;

    Patch scores = {};
    Patch slopes = {};
    sum_over_head(panels, width(), rows(), scores, [&](int c) {
      const auto line = [&](int i) { return keys + (c + i) * kPageSize; };
      fill(panels.rows, lines(line, width() - c, rows()));
      fill_transposed(panels.columns, of(attention_.q, c));
    });
    sum_over_head(panels, width(), rows(), slopes, [&](int c) {
      const auto line = [&](int i) { return values + i * width() + c; };
      fill_transposed(panels.rows, lines(line, rows(), width() - c));
      fill_transposed(panels.columns, of(grads_.dy, c));
    });
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const auto statistics = QueryStatistics::of(
          attention_, grads_, queries.head(first + least(patch_column() + e, count - 1)));
#pragma unroll
      for (int r = 0; r < 4; ++r)
        statistics.differentiate(attention_.scale, scores[r][e], slopes[r][e]);
    }
    fill(shared.slopes, slopes);
    fill(shared.probabilities, scores);

    const Mask mask(count, [&](int row) {
      return queries.viewers(span_.positions.begin + row).shifted(-first);
    });
#pragma unroll 1
    for (int i = 0; i < 2 * kHeadPatches; ++i) {
      if (coordinate(i) >= width()) continue;
      __syncthreads();
      fill(panels.columns, of(is_key(i) ? attention_.q : grads_.dy, coordinate(i)));
      __syncthreads();
      Patch chains = {chain(i, 0), chain(i, 1), chain(i, 2), chain(i, 3)};
      multiply(is_key(i) ? shared.slopes : shared.probabilities, panels.columns, mask, chains);
#pragma unroll
      for (int r = 0; r < 4; ++r) chain(i, r) = chains[r];
    }
  }

  __device__ __forceinline__ void add_to_totals(int64_t kv_head) const {
    const int64_t pitch = attention_.cache.shape.kv_heads * width();
#pragma unroll 1
    for (int i = 0; i < 2 * kHeadPatches; ++i) {
      const int c = coordinate(i) + patch_column();
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (patch_row() + r >= rows() || c >= width()) continue;
        float* total = (is_key(i) ? grads_.dk : grads_.dv) + (span_.row + patch_row() + r) * pitch +
                       kv_head * width() + c;
        store(load(total, width() - c) + chain(i, r), total, width() - c);
      }
    }
  }

 private:
  __device__ int width() const { return static_cast<int>(attention_.cache.shape.head_dim); }
  __device__ int rows() const { return static_cast<int>(span_.positions.size()); }
  __device__ static Quad& chain(int i, int r) {
    return shared_memory<KeyShared>().chains[i][r][thread_id()];
  }
  // The patches of dk and dv alternate.
  __device__ static bool is_key(int i) { return i % 2 == 0; }
  __device__ int coordinate(int i) const { return slab_ + i / 2 * kPatchColumns; }

  const AttentionView& attention_;
  const AttentionGradientsView& grads_;
  const KeySpan& span_;
  int slab_;
};

__global__ void __launch_bounds__(kBlockThreads, 2)
    key_gradient_kernel(JobTable<KeySpan> jobs, AttentionView attention,
                        AttentionGradientsView grads) {
  const auto [span, block] = jobs.find();
  const int64_t kv_heads = attention.cache.shape.kv_heads;
  const int64_t kv_head = block % kv_heads;
  const int slab = static_cast<int>(block / kv_heads) * kHeadSlab;
  for (int64_t tile = span.tiles.end - 1; tile >= span.tiles.begin; --tile) {
    const Queries queries(attention, tile, kv_head);
    const KeyChains chains(attention, grads, span, slab);
    for (int first = 0; first < queries.count(); first += kPatchColumns) {
      chains.add(queries, first);
    }
    chains.add_to_totals(kv_head);
  }
}

}  // namespace

void attend_backward_by_fma(const AttentionCall& call, std::span<const KeySpan> spans,
                            const AttentionGradientsView& grads) {
  call.query_jobs(kPatchRows)
      .launch(query_gradient_kernel, kBlockThreads, sizeof(QueryShared), call.view(), grads);

  JobList<KeySpan> jobs;
  for (const KeySpan& span : spans) {
    for (int64_t i = 0; i * kPatchRows < span.positions.size(); ++i) {
      const Range part = piece(i, kPatchRows, span.positions.size());
      jobs.add({part.shifted(span.positions.begin), span.row + part.begin, span.tiles},
               call.blocks_per_job());
    }
  }
  jobs.launch(key_gradient_kernel, kBlockThreads, sizeof(KeyShared), call.view(), grads);
}

}  // namespace zerodrift::gpu
