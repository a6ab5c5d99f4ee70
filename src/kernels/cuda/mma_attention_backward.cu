// Attention's backward pass on tensor cores.
#include "kernels/cuda/mma_attention.h"
#include "kernels/cuda/staging.h"

namespace zerodrift::gpu {
namespace {

struct StagedQueries {
  const uint16_t* q;
  const uint16_t* dy;
};

// For each page, the pipeline brings the keys, the values, and the slab's keys again.
__global__ void __launch_bounds__(kBlockThreads, 2)
    mma_query_gradient_kernel(JobTable<QueryJob> jobs, AttentionView attention,
                              AttentionGradientsView grads, StagedQueries staged) {
  const MmaQueryBlock block(attention, jobs.find());
  SquareShared& shared = shared_memory<SquareShared>();
  const int parts = block.parts();
  block.hold(shared.held, staged.q);
  block.hold(shared.held + parts, staged.dy);
  Pipeline pipeline(shared.stages, [&, page = block.first_page(), step = 0](Square& to) mutable {
    if (page == block.end_page()) return;
    const bool values = step >= parts && step < 2 * parts;
    block.fetch(to, page, !values,
                step < parts ? step
                : values     ? step - parts
                             : block.slab() + step - 2 * parts);
    if (++step < 2 * parts + block.slab_parts()) return;
    step = 0;
    ++page;
  });

  const QueryStatistics statistics[2] = {QueryStatistics::of(attention, grads, block.head(0)),
                                         QueryStatistics::of(attention, grads, block.head(1))};
  Strip sums[kSlabParts] = {};
  for (int page = block.first_page(); page < block.end_page(); ++page) {
    Strip scores = {};
    Strip slopes = {};
    for (int part = 0; part < parts; ++part) {
      multiply_squares<Along::kTerms, Along::kLines>(shared.held[part], pipeline.next(), scores);
    }
    for (int part = 0; part < parts; ++part) {
      multiply_squares<Along::kTerms, Along::kTerms>(shared.held[parts + part], pipeline.next(),
                                                     slopes);
    }
    for_strip([&](int n, int e) {
      statistics[e / 2].differentiate(attention.scale, scores[0][n][e], slopes[0][n][e]);
      if (!block.sees(page, n, e)) slopes[0][n][e] = 0;
    });
    block.add_page<Along::kTerms>(StripOperand(slopes), pipeline, sums);
  }
  block.write(sums, grads.dq);
}

// Goes over the squares of queries that see any key of a span: tiles last first, and each tile's
// queries in order.
class ViewerWalk {
 public:
  __device__ ViewerWalk(const AttentionView& attention, const KeySpan& span, int kv_head)
      : attention_(attention),
        span_(span),
        kv_head_(kv_head),
        tile_(static_cast<int>(span.tiles.end) - 1) {
    advance();
  }

  __device__ bool done() const { return tile_ < span_.tiles.begin; }
  __device__ int tile() const { return tile_; }
  __device__ int first() const { return first_; }
  __device__ Queries queries() const { return {attention_, tile_, kv_head_}; }

  __device__ void advance() {
    for (; !done(); --tile_, first_ = -kSquare) {
      const Queries all = queries();
      while ((first_ += kSquare) < all.count()) {
        const Range keys = all.keys(first_, least(first_ + kSquare, all.count()) - 1);
        if (!keys.within(span_.positions).empty()) return;
      }
    }
  }

 private:
  const AttentionView& attention_;
  const KeySpan& span_;
  int kv_head_;
  int tile_;
  int first_ = -kSquare;
};

// A block has one part of the keys and values of one span, which are the rows of its strips. For
// each square of queries, the pipeline brings q, dy, and then that part of both again.
__global__ void __launch_bounds__(kBlockThreads, 2)
    mma_key_gradient_kernel(JobTable<KeySpan> jobs, AttentionView attention,
                            AttentionGradientsView grads, StagedQueries staged) {
  const Placed<KeySpan>& entry = jobs.entries[jobs.index()];
  const KeySpan& span = entry.job;
  const auto kv_heads = static_cast<int>(attention.cache.shape.kv_heads);
  const int kv_head = static_cast<int>(block_id() - entry.block) % kv_heads;
  const int own_part = static_cast<int>(block_id() - entry.block) / kv_heads;
  const HeadSquares head(attention.cache, kv_head);
  const int parts = head.parts();
  SquareShared& shared = shared_memory<SquareShared>();
  ViewerWalk walk(attention, span, kv_head);
  if (walk.done()) return;

  // Sequences may hold the span's keys in different pages, but with the same contents.
  const auto base = static_cast<int>(span.positions.begin / kSquare * kSquare);
  const int32_t page = walk.queries().page(base / kSquare);
  for (int part = 0; part < parts; ++part) {
    const auto filled = static_cast<int>(span.positions.end - base);
    head.fetch_keys(shared.held[part], page, filled, part);
    head.fetch_values(shared.held[parts + part], page, filled, part);
  }
  Pipeline pipeline(shared.stages, [&, ahead = walk, step = 0](Square& to) mutable {
    if (ahead.done()) return;
    const bool q = step < parts || step == 2 * parts;
    head.fetch_queries(to, q ? staged.q : staged.dy, ahead.queries(), ahead.first(),
                       step < 2 * parts ? step % parts : own_part);
    if (++step < 2 * parts + 2) return;
    step = 0;
    ahead.advance();
  });

  const auto add_to = [&](float* total, Strip& chains) {
    const int top = opaque(base + strip_row(0));
    const int first = opaque(own_part * kSquare + strip_column(0, 0));
    for_fragments<2, kSquare / 8>([&](int half, int n) {
      const int64_t key = top + 8 * half - span.positions.begin;
      const int c = first + 8 * n;
      if (key < 0 || key >= span.positions.size()) return;
      float* at = total + ((span.row + key) * kv_heads + kv_head) * head.width() + c;
      Quad sum{};
      load_pair(sum, half, at, head.width() - c);
      store_pair(sum + chains[0][n], half, at, head.width() - c);
    });
  };
  while (!walk.done()) {
    Strip dk = {};
    Strip dv = {};
    for (const int tile = walk.tile(); walk.tile() == tile; walk.advance()) {
      const Queries queries = walk.queries();
      const int count = queries.count() - walk.first();
      if (thread_id() < least(count, kSquare)) {
        shared.statistics[thread_id()] =
            QueryStatistics::of(attention, grads, queries.head(walk.first() + thread_id()));
      }
      int viewers[2][2];  // of each of this thread's rows, counted within the square
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Range own = queries.viewers(base + strip_row(2 * half)).shifted(-walk.first());
        viewers[half][0] = static_cast<int>(most(least(own.begin, count), 0));
        viewers[half][1] = static_cast<int>(most(least(own.end, count), 0));
      }
      Strip scores = {};
      Strip slopes = {};
      for (int part = 0; part < parts; ++part) {
        multiply_squares<Along::kLines, Along::kTerms>(shared.held[part], pipeline.next(), scores);
      }
      for (int part = 0; part < parts; ++part) {
        multiply_squares<Along::kTerms, Along::kTerms>(shared.held[parts + part], pipeline.next(),
                                                       slopes);
      }
      for_strip([&](int n, int e) {
        const int u = strip_column(n, e);
        shared.statistics[u].differentiate(attention.scale, scores[0][n][e], slopes[0][n][e]);
        if (u < viewers[e / 2][0] || u >= viewers[e / 2][1]) scores[0][n][e] = slopes[0][n][e] = 0;
      });
      const StripOperand probabilities(scores);
      StripOperand(slopes).multiply<Along::kLines>(pipeline.next(), dk);
      probabilities.multiply<Along::kLines>(pipeline.next(), dv);
    }
    add_to(grads.dk, dk);
    add_to(grads.dv, dv);
  }
}

}  // namespace

void attend_backward_by_mma(Device& device, const AttentionCall& call,
                            const AttentionGradients& tensors,
                            const AttentionGradientsView& grads) {
  const int64_t width = call.attention().cache.shape.head_dim;
  const std::array operands = {call.attention().q.reshaped(width), tensors.dy.reshaped(width)};
  const Staging staging(device, operands);
  const StagedQueries staged{staging.of(operands[0]), staging.of(operands[1])};
  const size_t bytes = SquareShared::bytes(2 * ceil_div(width, kSquare));
  call.query_jobs(kSquare).launch(mma_query_gradient_kernel, kBlockThreads, bytes, call.view(),
                                  grads, staged);

  // A prompt's keys have many times the viewers of a completion's, so they start first.
  std::vector<KeySpan> spans(tensors.spans.begin(), tensors.spans.end());
  std::ranges::stable_sort(spans, std::greater(),
                           [](const KeySpan& span) { return span.tiles.size(); });
  JobList<KeySpan> jobs;
  for (const KeySpan& span : spans) jobs.add(span, call.blocks_per_job(kSquare));
  jobs.launch(mma_key_gradient_kernel, kBlockThreads, bytes, call.view(), grads, staged);
}

}  // namespace zerodrift::gpu
