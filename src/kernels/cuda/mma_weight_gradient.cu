// Weight gradients on tensor cores. A block runs all the chains of its tile, and its pipeline
// fetches on from one chain into the next.
#include "kernels/cuda/mma_tile.h"
#include "kernels/cuda/staging.h"
#include "kernels/cuda/weight_gradient.h"

namespace zerodrift::gpu {
namespace {

// One operand's staged copies.
struct StagedRows {
  const uint16_t* rows;
  const uint16_t* waiting;
};

struct MmaOuterJob {
  OuterJob outer;
  StagedRows dy;
  StagedRows x;
};

template <class T>
struct OuterStage {
  OperandPanel<Along::kLines, T::kRows, T::kDepth> dy;
  OperandPanel<Along::kLines, T::kColumns, T::kDepth> x;
};

// Fetches `lines` columns from `first_line` on, of the chain's terms from `first` on.
template <class T, class P>
__device__ __forceinline__ void fetch_terms(P& panel, const StagedRows& from, int64_t width,
                                            int64_t first_line, int lines, const Chain& chain,
                                            int first) {
  const auto pitch = static_cast<int>(staged_pitch(width));
  const int last = static_cast<int>(chain.rows.end) - 1 + chain.waiting;
  panel.template fetch<T::kThreads>(static_cast<int>(chain.terms()) - first, lines, [&](int i) {
    const bool waits = first + i < chain.waiting;
    const int row = (waits ? int{kMmaDepth} - 1 : last) - (first + i);
    return (waits ? from.waiting : from.rows) + int64_t{row} * pitch + first_line;
  });
}

// With kHoldsTotal, the total stays in registers from one pack to the next.
template <class T, bool kHoldsTotal>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    mma_weight_gradient_kernel(JobTable<MmaOuterJob> jobs, const Chain* list) {
  const int64_t index = jobs.index();
  const MmaOuterJob& staged = jobs.entries[index].job;
  const OuterJob& job = staged.outer;
  const MmaTile<T> tile(job.shape, block_id() - jobs.entries[index].block);
  const Chain* const end = list + job.chains.end;

  const Chain* fetching = list + job.chains.begin;
  int fetched = 0;
  Pipeline pipeline(shared_memory<OuterStage<T>[T::kStages]>(), [&](OuterStage<T>& stage) {
    for (; fetching < end && fetched >= fetching->terms(); ++fetching) fetched = 0;
    if (fetching == end) return;
    const Chain chain = *fetching;
    fetch_terms<T>(stage.dy, staged.dy, job.shape.rows, tile.row, tile.rows, chain, fetched);
    fetch_terms<T>(stage.x, staged.x, job.shape.cols, tile.column, tile.columns, chain, fetched);
    fetched += T::kDepth;
  });

  typename T::Sums partial = {};
  typename T::Sums total = {};
  bool has_total = false;
  if (job.partial != nullptr) tile.read(partial, job.partial);
  for (const Chain* chain = list + job.chains.begin; chain < end; ++chain) {
    typename T::Sums chains = {};
    if (chain->resumes) tile.read(chains, job.chain);
    for (auto left = static_cast<int>(chain->terms()); left > 0; left -= T::kDepth) {
      const OuterStage<T>& stage = pipeline.next();
      multiply_panels<Along::kLines, Along::kLines, T::kDepth>(stage.dy, T::row(), stage.x,
                                                               T::column(), chains);
    }
    if (chain->suspends) {
      tile.write(chains, job.chain);
      continue;
    }
    const bool follows = chain->follows;
    T::each([&](int m, int n) {
      partial[m][n] = follows ? partial[m][n] + chains[m][n] : chains[m][n];
    });
    if (chain->closes_pack) {
      typename T::Sums& sum = kHoldsTotal ? total : chains;
      if (!has_total) tile.read(sum, job.total);
      T::each([&](int m, int n) { sum[m][n] = sum[m][n] + partial[m][n]; });
      has_total = kHoldsTotal;
      if (!kHoldsTotal) tile.write(sum, job.total);
    } else if (job.partial != nullptr) {
      tile.write(partial, job.partial);
    }
  }
  if (has_total) tile.write(total, job.total);
}

template <class T, bool kHoldsTotal>
void launch_mma_tiles(std::span<const MmaOuterJob> sums, const Chain* list) {
  JobList<MmaOuterJob> jobs;
  for (const MmaOuterJob& job : sums) jobs.add(job, job.outer.shape.count(T::kRows, T::kColumns));
  jobs.launch(mma_weight_gradient_kernel<T, kHoldsTotal>, T::kThreads,
              T::kStages * sizeof(OuterStage<T>), list);
}

}  // namespace

void run_mma_weight_gradients(Device& device, std::span<const WeightGradient* const> sums,
                              std::span<const OuterJob> jobs, const Chain* list, bool large_tiles) {
  std::vector<Tensor> operands;
  int64_t rows = 0;
  int64_t later_packs = 0;
  for (const WeightGradient* sum : sums) {
    operands.insert(operands.end(), {sum->dy, sum->x, sum->waiting_dy, sum->waiting_x});
    rows += sum->x.rows();
    later_packs += most(std::ranges::count(sum->chains, true, &Chain::closes_pack) - 1, 0);
  }
  const Staging staged(device, operands);
  std::vector<MmaOuterJob> whole;
  for (size_t i = 0; i < sums.size(); ++i) {
    whole.push_back({jobs[i],
                     {staged.of(sums[i]->dy), staged.of(sums[i]->waiting_dy)},
                     {staged.of(sums[i]->x), staged.of(sums[i]->waiting_x)}});
  }
  // A large tile has no registers for the total, so it moves it once a pack. Short packs, such as
  // an expert's, would spend their time on that.
  if (large_tiles && rows >= later_packs * kChainLength) {
    launch_mma_tiles<LargeMma, false>(whole, list);
  } else {
    launch_mma_tiles<SmallMma, true>(whole, list);
  }
}

}  // namespace zerodrift::gpu
