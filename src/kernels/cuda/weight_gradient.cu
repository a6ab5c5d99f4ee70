#include "kernels/cuda/weight_gradient.h"

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/tile.h"

namespace zerodrift::gpu {
namespace {

// Reads several quads before it writes any, so that their latencies overlap.
template <class T>
__device__ void add_to_total(const Tile<T>& tile, const typename T::Shared& shared, float* total) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (int first = 0; first < T::kQuads; first += kBatch) {
    Quad held[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) held[i] = tile.read(total, first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      tile.write(held[i] + shared.sums[first + i][thread_id()], total, first + i);
    }
  }
}

template <class T>
__device__ __forceinline__ void swap_with_registers(typename T::Shared& shared,
                                                    Quad (&chains)[T::kQuads]) {
#pragma unroll
  for (int q = 0; q < T::kQuads; ++q) {
    const Quad held = shared.sums[q][thread_id()];
    shared.sums[q][thread_id()] = chains[q];
    chains[q] = held;
  }
}

// A block keeps its tile of the pack's partial in shared memory, and runs the chains in turn.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    weight_gradient_kernel(JobTable<OuterJob> jobs, const Chain* list) {
  const auto [job, block] = jobs.find();
  auto& shared = shared_memory<typename T::Shared>();
  const Tile<T> tile(job.shape, block);
  const auto [outputs, inputs] = job.shape;
  const auto partial = [&](int q) -> Quad& { return shared.sums[q][thread_id()]; };

#pragma unroll 1
  for (int q = 0; q < T::kQuads; ++q) {
    partial(q) = job.partial != nullptr ? tile.read(job.partial, q) : Quad{};
  }
  for (int64_t c = job.chains.begin; c < job.chains.end; ++c) {
    const Chain chain = list[c];
    Quad chains[T::kQuads] = {};
    // A carried chain passes through shared memory, since a loop cannot index registers.
    if (chain.resumes) {
      swap_with_registers<T>(shared, chains);
#pragma unroll 1
      for (int q = 0; q < T::kQuads; ++q) partial(q) = tile.read(job.chain, q);
      swap_with_registers<T>(shared, chains);
    }
    if (!chain.rows.empty()) {
      using Rows = Operand<T, float, Along::kLines>;
      const int64_t last = chain.rows.end - 1;
      run_chains<T>(Rows(job.dy + last * outputs + tile.row, -outputs, tile.rows),
                    Rows(job.x + last * inputs + tile.column, -inputs, tile.columns),
                    static_cast<int>(chain.rows.size()), shared, chains);
    }
    if (chain.suspends) {
      swap_with_registers<T>(shared, chains);
#pragma unroll 1
      for (int q = 0; q < T::kQuads; ++q) tile.write(partial(q), job.chain, q);
      swap_with_registers<T>(shared, chains);
      continue;
    }
#pragma unroll
    for (int q = 0; q < T::kQuads; ++q) {
      partial(q) = chain.follows ? partial(q) + chains[q] : chains[q];
    }
    if (chain.closes_pack) {
      add_to_total(tile, shared, job.total);
    } else if (job.partial != nullptr) {
#pragma unroll 1
      for (int q = 0; q < T::kQuads; ++q) tile.write(partial(q), job.partial, q);
    }
  }
}

// --- Column sums, for biases and gains ---
// There are few columns and many rows. A block takes a warp's width of columns; its warps run a
// chain each, and the first warp then adds them in order.

constexpr int kColumnWays = 16;
using ColumnChains = float[kColumnWays][kWarp];

__device__ float column_chain(const OuterJob& job, Range rows, int64_t column, float sum) {
#pragma unroll 16
  for (int64_t r = rows.end - 1; r >= rows.begin; --r) sum += job.x[r * job.shape.cols + column];
  return sum;
}

__global__ void __launch_bounds__(kColumnWays* kWarp)
    column_sum_kernel(JobTable<OuterJob> jobs, const Chain* list) {
  const auto [job, block] = jobs.find();
  ColumnChains& ready = shared_memory<ColumnChains>();
  const int lane = thread_id() % kWarp;
  const int way = thread_id() / kWarp;
  const int64_t column = block * kWarp + lane;
  const bool inside = column < job.shape.cols;
  const bool adds = inside && way == 0;

  float partial = adds && job.partial != nullptr ? job.partial[column] : 0.0F;
  for (int64_t first = job.chains.begin; first < job.chains.end; first += kColumnWays) {
    const int64_t count = least(job.chains.end - first, kColumnWays);
    if (inside && way < count && !list[first + way].resumes) {
      ready[way][lane] = column_chain(job, list[first + way].rows, column, 0.0F);
    }
    __syncthreads();
    for (int i = 0; adds && i < count; ++i) {
      const Chain chain = list[first + i];
      const float c =
          chain.resumes ? column_chain(job, chain.rows, column, job.chain[column]) : ready[i][lane];
      const float p = chain.follows ? partial + c : c;
      if (chain.suspends) {
        job.chain[column] = c;
      } else if (chain.closes_pack) {
        job.total[column] += p;
      } else {
        partial = p;
      }
    }
    __syncthreads();
  }
  if (adds && job.partial != nullptr) job.partial[column] = partial;
}

template <class T>
void launch_tiles(const std::vector<OuterJob>& sums, const Chain* list) {
  JobList<OuterJob> jobs;
  for (const OuterJob& job : sums) jobs.add(job, job.shape.count(T::kSide, T::kSide));
  jobs.launch(weight_gradient_kernel<T>, kBlockThreads, sizeof(typename T::Shared), list);
}

}  // namespace

void CudaDevice::weight_gradient(std::span<const WeightGradient> sums) {
  std::vector<Chain> chains;
  std::vector<OuterJob> matrices;
  std::vector<const WeightGradient*> matrix_sums;
  std::vector<TileGrid> shapes;
  JobList<OuterJob> columns;
  for (const WeightGradient& sum : sums) {
    const OuterJob job{.dy = sum.dy.data(),
                       .x = sum.x.data(),
                       .total = sum.total.data(),
                       .partial = sum.partial.data(),
                       .chain = sum.chain.data(),
                       .shape = {sum.total.rows(), sum.total.cols()},
                       .chains = Range{0, std::ssize(sum.chains)}.shifted(std::ssize(chains))};
    chains.insert(chains.end(), sum.chains.begin(), sum.chains.end());
    if (sum.dy) {
      matrices.push_back(job);
      matrix_sums.push_back(&sum);
      shapes.push_back(job.shape);
    } else {
      ZD_CHECK(job.shape.rows == 1);
      columns.add(job, ceil_div(job.shape.cols, kWarp));
    }
  }
  const Array<Chain> list(chains);
  columns.launch(column_sum_kernel, kColumnWays * kWarp, sizeof(ColumnChains), list.data());
  if (matrices.empty()) return;
  const bool large = suits_large_tiles(shapes, multiprocessors_);
  if (uses_tensor_cores()) {
    run_mma_weight_gradients(*this, matrix_sums, matrices, list.data(), large);
  } else if (large) {
    launch_tiles<LargeTile>(matrices, list.data());
  } else {
    launch_tiles<SmallTile>(matrices, list.data());
  }
}

}  // namespace zerodrift::gpu
