#include <algorithm>
#include <limits>
#include <mutex>

#include "base/text.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/make_cuda_device.h"

namespace zerodrift {
namespace gpu {
namespace {

// With no `from`, it writes zeros. Every tensor's elements are whole 16-bit words.
struct CopyJob {
  const uint16_t* from;
  uint16_t* to;
  int64_t words;
};

constexpr int64_t kBlockWords = 8 * kBlockThreads;

__global__ void copy_kernel(JobTable<CopyJob> jobs) {
  const auto [job, block] = jobs.find();
  const Range part = piece(block, kBlockWords, job.words);
  for (int64_t i = part.begin + thread_id(); i < part.end; i += kBlockThreads) {
    job.to[i] = job.from != nullptr ? job.from[i] : 0;
  }
}

// For many small copies at once, and for any inside a graph.
void copy_by_kernel(std::span<const Copy> copies) {
  JobList<CopyJob> jobs;
  for (const auto& [from, to] : copies) {
    ZD_CHECK(!from || (from.size() == to.size() && from.dtype() == to.dtype()));
    const CopyJob job{reinterpret_cast<const uint16_t*>(from.address()),
                      reinterpret_cast<uint16_t*>(to.address()), to.bytes() / 2};
    jobs.add(job, ceil_div(job.words, kBlockWords));
  }
  jobs.launch(copy_kernel, kBlockThreads, 0);
}

}  // namespace

// Counts the tensors' bytes against the limit. Buffers keep it alive.
class CudaDevice::Ledger {
 public:
  void take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > limit_ - use_.live) {
      fail<RunError>(
          "max_memory leaves {} of the GPU for tensors; {} are in use and {} more are needed",
          format_bytes(limit_), format_bytes(use_.live), format_bytes(bytes));
    }
    use_.live += bytes;
    use_.peak = std::max(use_.peak, use_.live);
  }

  void give_back(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    use_.live -= bytes;
  }

  void set_limit(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

  MemoryUse use() const {
    const std::lock_guard lock(mutex_);
    return use_;
  }

 private:
  mutable std::mutex mutex_;
  int64_t limit_ = std::numeric_limits<int64_t>::max();
  MemoryUse use_;
};

CudaDevice::CudaDevice(Arithmetic arithmetic, int multiprocessors)
    : Device(arithmetic), ledger_(std::make_shared<Ledger>()), multiprocessors_(multiprocessors) {}

std::string CudaDevice::name() const { return "cuda"; }

std::unique_ptr<StepGraph> CudaDevice::make_step_graph() { return new_step_graph(); }

Buffer CudaDevice::allocate(int64_t bytes) {
  ledger_->take(bytes);
  Buffer memory;
  try {
    memory = take_memory(bytes);
  } catch (...) {
    ledger_->give_back(bytes);
    throw;
  }
  return {memory.get(), [memory, ledger = ledger_, bytes](std::byte*) mutable {
            memory = nullptr;
            ledger->give_back(bytes);
          }};
}

Buffer CudaDevice::allocate_pinned(int64_t bytes) {
  return {static_cast<std::byte*>(gpu::allocate_pinned(bytes)), release_pinned};
}

void CudaDevice::synchronize() {
  stop_recording();
  gpu::synchronize();
}

void CudaDevice::limit_memory(int64_t bytes) { ledger_->set_limit(bytes); }

MemoryUse CudaDevice::memory_use() const { return ledger_->use(); }

std::optional<int64_t> CudaDevice::own_free_memory() const { return free_bytes(); }

void CudaDevice::upload_bytes(std::span<const std::byte> from, const Tensor& to) {
  ZD_CHECK(std::ssize(from) == to.bytes());
  stop_recording();
  copy_in(to.address(), from.data(), to.bytes());
}

void CudaDevice::download_bytes(const Tensor& from, std::span<std::byte> to) {
  ZD_CHECK(from.bytes() == std::ssize(to));
  stop_recording();
  copy_out(to.data(), from.address(), from.bytes());
}

void CudaDevice::copy(const Tensor& from, const Tensor& to) {
  ZD_CHECK(from.size() == to.size() && from.dtype() == to.dtype());
  if (is_recording()) return copy_by_kernel(std::array{Copy{from, to}});
  copy_within(to.address(), from.address(), to.bytes());
}

void CudaDevice::copy_all(std::span<const Copy> copies) { copy_by_kernel(copies); }

void CudaDevice::clear(const Tensor& tensor) {
  if (is_recording()) return copy_by_kernel(std::array{Copy{.to = tensor}});
  fill_zero(tensor.address(), tensor.bytes());
}

}  // namespace gpu

std::shared_ptr<Device> make_cuda_device(Arithmetic arithmetic,
                                         std::optional<int> multiprocessors) {
  return std::make_shared<gpu::CudaDevice>(arithmetic,
                                           multiprocessors.value_or(gpu::multiprocessors()));
}

}  // namespace zerodrift
