#include "kernels/cuda/staging.h"

#include "kernels/cuda/instructions.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/quad.h"

namespace zerodrift::gpu {
namespace {

struct StageJob {
  const float* from;
  int64_t offset;  // of the copy, in bytes
  int64_t rows;
  int64_t cols;
};

// A thread writes eight elements.
__global__ void stage_kernel(JobTable<StageJob> jobs, std::byte* buffer) {
  const auto [job, block] = jobs.find();
  const int64_t chunk = block * kBlockThreads + thread_id();
  const int64_t across = staged_pitch(job.cols) / 8;
  const int64_t row = chunk / across;
  if (row >= job.rows) return;
  const int64_t column = (chunk - row * across) * 8;
  const float* from = job.from + row * job.cols + column;
  const Quad low = load(from, job.cols - column);
  const Quad high = load(from + 4, job.cols - column - 4);
  reinterpret_cast<uint4*>(buffer + job.offset)[chunk] = {
      pack_bfloat16(low[0], low[1]), pack_bfloat16(low[2], low[3]), pack_bfloat16(high[0], high[1]),
      pack_bfloat16(high[2], high[3])};
}

}  // namespace

Staging::Staging(Device& device, std::span<const Tensor> tensors) {
  JobList<StageJob> jobs;
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (!tensor || !offsets_.emplace(key_of(tensor), bytes).second) continue;
    jobs.add({tensor.data(), bytes, tensor.rows(), tensor.cols()},
             thread_each(staged_bytes(tensor) / int64_t{sizeof(uint4)}).blocks);
    bytes += staged_bytes(tensor);
  }
  buffer_ = device.allocate(bytes);
  jobs.launch(stage_kernel, kBlockThreads, 0, buffer_.get());
}

const uint16_t* Staging::of(const Tensor& tensor) const {
  if (!tensor) return nullptr;
  return reinterpret_cast<const uint16_t*>(buffer_.get() + offsets_.at(key_of(tensor)));
}

}  // namespace zerodrift::gpu
