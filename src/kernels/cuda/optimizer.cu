// A block has one leaf.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

constexpr int kLeafBlocks = kLeafSize / kRowBlock;
constexpr int kThreads = kLeafBlocks * kTeam;
using LeafBlocks = float[kLeafBlocks];

// Only `weight` and `size` are set for a sum of squares.
struct AdamJob {
  float* weight;
  int64_t size;
  float* gradient;
  float* first_moment;
  float* second_moment;
  float decay;
};

JobList<AdamJob> jobs_of(std::span<const AdamTensors> tensors) {
  JobList<AdamJob> jobs;
  for (const AdamTensors& t : tensors) {
    jobs.add({t.weight.data(), t.weight.size(), t.gradient.data(), t.first_moment.data(),
              t.second_moment.data(), t.decay},
             ceil_div(t.weight.size(), kLeafSize));
  }
  return jobs;
}

// Each team sums one block of the leaf.
template <class Term>
__device__ void write_leaf_sum(int64_t leaf, int64_t size, double* sums, const Term& term) {
  LeafBlocks& blocks = shared_memory<LeafBlocks>();
  const int team = thread_id() / kTeam;
  const float value = block_sum(piece(leaf * kLeafBlocks + team, kRowBlock, size), term);
  if (lane_id() == 0) blocks[team] = value;
  __syncthreads();
  if (thread_id() != 0) return;
  double total = 0;
  for (const float block : blocks) total += block;
  sums[block_id()] = total;
}

__global__ void squares_kernel(JobTable<AdamJob> jobs, double* sums) {
  const auto [job, leaf] = jobs.find();
  write_leaf_sum(leaf, job.size, sums, [x = job.weight](int64_t i) { return x[i] * x[i]; });
}

__global__ void try_adamw_kernel(JobTable<AdamJob> jobs, AdamStep step, double* sums) {
  const Placed<AdamJob> placed = jobs.find();
  const AdamJob& job = placed.job;
  write_leaf_sum(placed.block, job.size, sums, [&](int64_t i) {
    const scalar::AdamState old{job.weight[i], job.first_moment[i], job.second_moment[i]};
    return scalar::squared_change(old.weight, scalar::adamw(step, job.decay, old, job.gradient[i]));
  });
}

__global__ void adamw_kernel(JobTable<AdamJob> jobs, AdamStep step) {
  const auto [job, leaf] = jobs.find();
  const Range range = piece(leaf, kLeafSize, job.size);
  for (int64_t i = range.begin + 4 * thread_id(); i < range.end; i += 4 * kThreads) {
    const int64_t left = range.end - i;
    Quad w = load(job.weight + i, left);
    Quad m = load(job.first_moment + i, left);
    Quad v = load(job.second_moment + i, left);
    const Quad g = load(job.gradient + i, left);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const scalar::AdamState next = scalar::adamw(step, job.decay, {w[e], m[e], v[e]}, g[e]);
      w[e] = next.weight;
      m[e] = next.first_moment;
      v[e] = next.second_moment;
    }
    store(w, job.weight + i, left);
    store(m, job.first_moment + i, left);
    store(v, job.second_moment + i, left);
    store({}, job.gradient + i, left);
  }
}

}  // namespace

std::vector<double> CudaDevice::leaf_squares(std::span<const Tensor> tensors) {
  JobList<AdamJob> jobs;
  for (const Tensor& tensor : tensors) {
    jobs.add({tensor.data(), tensor.size()}, ceil_div(tensor.size(), kLeafSize));
  }
  const Array<double> sums(jobs.blocks());
  jobs.launch(squares_kernel, kThreads, sizeof(LeafBlocks), sums.data());
  return sums.read();
}

std::vector<double> CudaDevice::try_adamw(const AdamStep& step,
                                          std::span<const AdamTensors> tensors) {
  const JobList<AdamJob> jobs = jobs_of(tensors);
  const Array<double> sums(jobs.blocks());
  jobs.launch(try_adamw_kernel, kThreads, sizeof(LeafBlocks), step, sums.data());
  return sums.read();
}

void CudaDevice::adamw(const AdamStep& step, std::span<const AdamTensors> tensors) {
  jobs_of(tensors).launch(adamw_kernel, kThreads, 0, step);
}

}  // namespace zerodrift::gpu
