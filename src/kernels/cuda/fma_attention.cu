// Attention's forward pass in the portable arithmetic.
#include "kernels/cuda/fma_attention.h"

namespace zerodrift::gpu {
namespace {

struct Shared {
  PatchPanels panels;
  RowPanel weights;
};

// An online softmax rescales its sums whenever the maximum grows, and so rounds differently. The
// true maximum takes a pass of its own.
__device__ Quad find_maxima(const AttentionView& attention, const QueryBlock& block,
                            PatchPanels& panels) {
  Quad best = splat(-math::kInfinity);
  for (int64_t page = block.pages().begin; page < block.pages().end; ++page) {
    Patch scores = {};
    block.scores(attention.q, page, panels, scores);
    const Mask mask = block.mask(page);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (!mask.has(i / 4, patch_column() + i % 4)) continue;
      best[i / 4] = Larger()(best[i / 4], scores[i / 4][i % 4] * attention.scale);
    }
  }
  return each([](float value) { return team_fold(value, Larger()) + 0.0F; }, best);
}

__global__ void __launch_bounds__(kBlockThreads, 2)
    attend_kernel(JobTable<QueryJob> jobs, AttentionView attention, Precision precision) {
  const QueryBlock block(attention, jobs.find());
  Shared& shared = shared_memory<Shared>();
  const Quad maxima = find_maxima(attention, block, shared.panels);

  Patch sums[kHeadPatches] = {};
  Quad lanes{};  // this thread's lane of each query's row sum
  double totals[4] = {};
  for (int64_t page = block.pages().begin; page < block.pages().end; ++page) {
    Patch weights = {};
    block.scores(attention.q, page, shared.panels, weights);
    const Mask mask = block.mask(page);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float& weight = weights[i / 4][i % 4];
      const bool seen = mask.has(i / 4, patch_column() + i % 4);
      weight = seen ? math::exp(weight * attention.scale - maxima[i / 4]) : 0.0F;
    }
    fill(shared.weights, weights);
    add_page(block, shared.weights, mask, shared.panels.columns, sums,
             [&](int c) { fill(shared.panels.columns, block.values(page, c)); });

    // A lane is never -0, so the zeros of unseen keys leave it as it is.
    for (int key = lane_id(); key < kPageSize; key += kTeam) {
      lanes = lanes + shared.weights[key][patch_row() / 4];
    }
    if ((page + 1) * kPageSize % kRowBlock == 0 || page + 1 == block.pages().end) {
#pragma unroll
      for (int r = 0; r < 4; ++r) totals[r] += team_sum(lanes[r]);
      lanes = {};
    }
  }

#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float scale = scalar::inverse(totals[r]);
#pragma unroll
    for (int i = 0; i < kHeadPatches; ++i) {
      block.write(rounded(sums[i][r] * splat(scale), precision), attention.y, r,
                  block.coordinate(i));
    }
    if (block.coordinate(0) == 0 && lane_id() == 0 && patch_row() + r < block.count()) {
      attention.softmax[2 * block.head(r)] = maxima[r];
      attention.softmax[2 * block.head(r) + 1] = scale;
    }
  }
}

}  // namespace

void attend_by_fma(const AttentionCall& call, Precision precision) {
  call.query_jobs(kPatchRows)
      .launch(attend_kernel, kBlockThreads, sizeof(Shared), call.view(), precision);
}

}  // namespace zerodrift::gpu
