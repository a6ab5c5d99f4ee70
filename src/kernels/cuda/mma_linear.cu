// Products with packed BF16 or quantised weights on tensor cores.
#include "kernels/cuda/mma_tile.h"
#include "kernels/cuda/quantized.h"

namespace zerodrift::gpu {
namespace {

// A packed weight's outputs are contiguous: the lines going forward, and the terms going back.
// A quantised one is widened by cells, which run along its inputs.
template <class T, Along kWeight>
struct LinearShared {
  struct Stage {
    OperandPanel<Along::kTerms, T::kRows, T::kDepth> in[T::kWays];
    OperandPanel<kWeight, T::kColumns, T::kDepth> weight[T::kWays];
  };

  Stage stages[T::kStages];
  // Last, since only a tiling with several ways has it.
  Quad chains[T::kDown * T::kAcross][T::kThreads];
};

template <class T, class P>
__device__ __forceinline__ void widen_cells(P& panel, const QuantizedWeight& weight, int output,
                                            int input) {
  panel.template fill<T::kThreads>(
      [&](int row, int column) { return weight.read(output + row, input + column); },
      [&](const QuantizedWeight::Cell& cell) {
        const auto pair = [&](int i) {
          return pack_bfloat16(weight.product(cell, i), weight.product(cell, i + 1));
        };
        return uint4{pair(0), pair(2), pair(4), pair(6)};
      });
}

template <class T, Along kWeight, bool kQuantized>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    mma_kernel(JobTable<LinearJob> jobs, LinearMode mode) {
  using Shared = LinearShared<T, kWeight>;
  constexpr int kChain = kChainLength;
  const Placed<LinearJob> placed = jobs.find();
  const LinearJob& job = placed.job;
  if (job.shape.rows == 0) return;
  Shared& shared = shared_memory<Shared>();
  const MmaTile<T> tile(job.shape, placed.block);
  const auto terms = static_cast<int>(job.terms);
  const auto in_pitch = static_cast<int>(staged_pitch(terms));
  const auto pitch = static_cast<int>(pitch_of(kWeight == Along::kTerms ? terms : job.shape.cols));
  const uint16_t* in = reinterpret_cast<const uint16_t*>(job.in) + tile.row * in_pitch;
  const uint16_t* weight = reinterpret_cast<const uint16_t*>(job.weight.values) +
                           (kWeight == Along::kTerms ? tile.column * pitch : tile.column);

  int fetched = 0;  // terms of the first way
  Pipeline pipeline(shared.stages, [&](typename Shared::Stage& stage) {
    if (fetched >= terms) return;
#pragma unroll
    for (int way = 0; way < T::kWays; ++way) {
      const int first = fetched + way * kChain;
      stage.in[way].template fetch<T::kThreads>(
          tile.rows, terms - first, [&](int r) { return in + int64_t{r} * in_pitch + first; });
      if constexpr (kQuantized) {
        const auto line = static_cast<int>(tile.column);
        widen_cells<T>(stage.weight[way], {job, mode}, kWeight == Along::kTerms ? line : first,
                       kWeight == Along::kTerms ? first : line);
      } else if constexpr (kWeight == Along::kTerms) {
        stage.weight[way].template fetch<T::kThreads>(tile.columns, terms - first, [&](int c) {
          return weight + int64_t{c} * pitch + first;
        });
      } else {
        stage.weight[way].template fetch<T::kThreads>(terms - first, tile.columns, [&](int k) {
          return weight + int64_t{first + k} * pitch;
        });
      }
    }
    fetched += T::kDepth;
    if (fetched % kChain == 0) fetched += (T::kWays - 1) * kChain;
  });

  typename T::Sums sums;
  T::each([&](int m, int n) { sums[m][n] = splat(kNothing); });
  if (mode.onto) tile.read(sums, job.out);
  for (int first = 0; first < terms; first += T::kWays * kChain) {
    typename T::Sums chains = {};
    for (int done = 0; done < least(terms - first, kChain); done += T::kDepth) {
      const auto& stage = pipeline.next();
      multiply_panels<Along::kTerms, kWeight, T::kDepth>(
          stage.in[T::way()], T::row(), stage.weight[T::way()], T::column(), chains);
    }
    if constexpr (T::kWays == 1) {
      T::each([&](int m, int n) { sums[m][n] = sums[m][n] + chains[m][n]; });
    } else {
      // A way past the end has chains of +0, and no sum is -0 by then.
      T::each([&](int m, int n) { shared.chains[m * T::kAcross + n][thread_id()] = chains[m][n]; });
      __syncthreads();
      for (int thread = thread_id(); T::way() == 0 && thread < T::kThreads;
           thread += kWarp * T::kWarps) {
        T::each([&](int m, int n) {
          sums[m][n] = sums[m][n] + shared.chains[m * T::kAcross + n][thread];
        });
      }
    }
  }
  if (T::way() > 0) return;
  T::each([&](int m, int n) {
    if (job.bias != nullptr) {
      Quad bias;
      const int c = T::column() + 8 * n + fragment_column(0);
      load_pair(bias, 0, job.bias + tile.column + c, tile.columns - c);
      sums[m][n] = sums[m][n] + Quad{{bias[0], bias[1], bias[0], bias[1]}};
    }
    sums[m][n] = rounded(sums[m][n], mode.precision);
  });
  tile.write(sums, job.out);
}

template <class T, bool kBackward, bool kQuantized>
LinearKernel described() {
  constexpr Along kWeight = kBackward != kQuantized ? Along::kTerms : Along::kLines;
  using Shared = LinearShared<T, kWeight>;
  return {mma_kernel<T, kWeight, kQuantized>, T::kThreads,
          T::kWays > 1 ? sizeof(Shared) : sizeof(Shared::stages), T::kRows,
          [](int64_t) { return T::kColumns; }};
}

template <class T>
bool fills(std::span<const TileGrid> shapes, int multiprocessors) {
  return count_tiles(shapes, T::kRows, T::kColumns) >= multiprocessors;
}

template <bool kQuantized>
LinearKernel chosen(std::span<const TileGrid> shapes, bool backward, int multiprocessors) {
  const bool large = suits_large_tiles(shapes, multiprocessors);
  if (backward)
    return large ? described<LargeMma, true, kQuantized>()
                 : described<SmallMma, true, kQuantized>();
  if (large) return described<LargeMma, false, kQuantized>();
  if (mean_rows(shapes) > ThinMma::kRows && fills<SmallMma>(shapes, multiprocessors)) {
    return described<SmallMma, false, kQuantized>();
  }
  if (fills<ThinMma>(shapes, 2 * multiprocessors)) return described<ThinMma, false, kQuantized>();
  return described<SplitMma, false, kQuantized>();
}

}  // namespace

LinearKernel mma_linear_kernel(std::span<const TileGrid> shapes, const LinearMode& mode,
                               int multiprocessors) {
  return mode.coding ? chosen<true>(shapes, mode.backward, multiprocessors)
                     : chosen<false>(shapes, mode.backward, multiprocessors);
}

}  // namespace zerodrift::gpu
