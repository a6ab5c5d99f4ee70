// Attention's forward pass on tensor cores.
#include "kernels/cuda/mma_attention.h"

#include "kernels/cuda/staging.h"

namespace zerodrift::gpu {
namespace {

// The four threads of a row hold the 16 lanes of its sum: 8i + 2t + j is lanes[2i + j] of thread t.
// This is the tree of fold_lanes().
__device__ float fold_row(const Quad& lanes) {
  float pair[2];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    pair[j] = lanes[j] + lanes[2 + j];
    pair[j] += __shfl_xor_sync(kWholeWarp, pair[j], 2);
    pair[j] += __shfl_xor_sync(kWholeWarp, pair[j], 1);
  }
  return pair[0] + pair[1];
}

// It goes over the keys twice, since the weights need the maximum of the whole row.
__global__ void __launch_bounds__(kBlockThreads, 2)
    mma_attend_kernel(JobTable<QueryJob> jobs, AttentionView attention, const uint16_t* q,
                      Precision precision) {
  const MmaQueryBlock block(attention, jobs.find());
  SquareShared& shared = shared_memory<SquareShared>();
  block.hold(shared.held, q);
  Pipeline pipeline(
      shared.stages, [&, sweep = 0, page = block.first_page(), step = 0](Square& to) mutable {
        if (sweep == 2) return;
        const bool keys = step < block.parts();
        block.fetch(to, page, keys, keys ? step : block.slab() + step - block.parts());
        if (++step < block.parts() + sweep * block.slab_parts()) return;
        step = 0;
        if (++page < block.end_page()) return;
        page = block.first_page();
        ++sweep;
      });
  const auto next_scores = [&](Strip& scores) {
    for (int part = 0; part < block.parts(); ++part) {
      multiply_squares<Along::kTerms, Along::kLines>(shared.held[part], pipeline.next(), scores);
    }
  };

  float maxima[2] = {-math::kInfinity, -math::kInfinity};
  for (int page = block.first_page(); page < block.end_page(); ++page) {
    Strip scores = {};
    next_scores(scores);
    for_strip([&](int n, int e) {
      if (block.sees(page, n, e))
        maxima[e / 2] = Larger()(maxima[e / 2], scores[0][n][e] * attention.scale);
    });
  }
#pragma unroll
  for (float& maximum : maxima) maximum = largest_of_four(maximum) + 0.0F;

  Strip sums[kSlabParts] = {};
  Quad lanes[2] = {};
  double totals[2] = {};
  for (int page = block.first_page(); page < block.end_page(); ++page) {
    Strip weights = {};
    next_scores(weights);
    // A lane is never -0, so the zeros of unseen keys leave it as it is.
    for_strip([&](int n, int e) {
      float& weight = weights[0][n][e];
      weight = block.sees(page, n, e) ? math::exp(weight * attention.scale - maxima[e / 2]) : 0.0F;
      lanes[e / 2][n % 2 * 2 + e % 2] += weight;
    });
    block.add_page<Along::kLines>(StripOperand(weights), pipeline, sums);
    if ((page + 1) * kSquare % kRowBlock != 0 && page + 1 < block.end_page()) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      totals[half] += fold_row(lanes[half]);
      lanes[half] = {};
    }
  }

  const float scales[2] = {scalar::inverse(totals[0]), scalar::inverse(totals[1])};
  for_fragments<kSlabParts, kSquare / 8>([&](int i, int n) {
    sums[i][0][n] =
        rounded(sums[i][0][n] * Quad{{scales[0], scales[0], scales[1], scales[1]}}, precision);
  });
  block.write(sums, attention.y);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (block.slab() > 0 || fragment_column(0) > 0 || !block.holds(half)) continue;
    attention.softmax[2 * block.head(half)] = maxima[half];
    attention.softmax[2 * block.head(half) + 1] = scales[half];
  }
}

}  // namespace

void attend_by_mma(Device& device, const AttentionCall& call, Precision precision) {
  const int64_t width = call.attention().cache.shape.head_dim;
  const Tensor q = call.attention().q.reshaped(width);
  const Staging staged(device, {&q, 1});
  call.query_jobs(kSquare).launch(mma_attend_kernel, kBlockThreads,
                                  SquareShared::bytes(ceil_div(width, kSquare)), call.view(),
                                  staged.of(q), precision);
}

}  // namespace zerodrift::gpu
