// Starting kernels, and finding one's place in them. Grids and blocks have one dimension.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "base/integers.h"
#include "kernels/cuda/queue.h"

namespace zerodrift::gpu {

// The tests compile the kernels for the host, and bring their own form of these two.
#ifdef __CUDACC__
template <class T>
__device__ T& shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

template <class... Parameters>
const void* entry_of(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}
#endif

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid,
            std::type_identity_t<Parameters>... parameters) {
  if (grid.blocks == 0) return;
  // A step graph compares arguments as bytes, and would update a node over stray padding.
#if __has_builtin(__builtin_clear_padding)
  (__builtin_clear_padding(&parameters), ...);
#endif
  std::array<void*, sizeof...(Parameters)> arguments{&parameters...};
  submit({entry_of(kernel), grid, arguments}, std::array{sizeof(Parameters)...});
}

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
inline constexpr int kBlockThreads = 128;  // unless a kernel has a reason for another number

__device__ inline int thread_id() { return static_cast<int>(threadIdx.x); }
__device__ inline int warp_id() { return thread_id() / kWarp; }
__device__ inline int warp_lane() { return thread_id() % kWarp; }
__device__ inline int64_t block_id() { return blockIdx.x; }

// A grid with a thread for each of `count` items, and this thread's item. It may be past the end.
inline Grid thread_each(int64_t count) { return {ceil_div(count, kBlockThreads), kBlockThreads}; }
__device__ inline int64_t item_id() { return block_id() * kBlockThreads + thread_id(); }

// By value, unlike std::min and std::max: device code cannot refer to the host's constants.
template <class T>
constexpr T least(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}
template <class T>
constexpr T most(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

// One launch serves many jobs, such as all experts of a layer. Each owns a run of the blocks.
template <class Job>
struct Placed {
  Job job;
  int64_t block;  // in a list, the job's first; from find(), this block's index within the job
};

template <class Job>
struct JobTable {
  const Placed<Job>* entries;
  int count;

  // Of this block's job.
  __device__ int index() const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (entries[middle].block <= block_id()) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ Placed<Job> find() const {
    const Placed<Job>& entry = entries[index()];
    return {entry.job, block_id() - entry.block};
  }
};

template <class Job>
class JobList {
 public:
  void add(const Job& job, int64_t blocks) {
    if (blocks > 0) entries_.push_back({job, blocks_});
    blocks_ += blocks;
  }

  int64_t blocks() const { return blocks_; }

  template <class... Rest>
  void launch(void (*kernel)(JobTable<Job>, Rest...), int threads, size_t shared_bytes,
              std::type_identity_t<Rest>... rest) const {
    if (entries_.empty()) return;
    const Array<Placed<Job>> entries(entries_);
    gpu::launch(kernel, {blocks_, threads, shared_bytes},
                {entries.data(), static_cast<int>(entries_.size())}, rest...);
  }

 private:
  std::vector<Placed<Job>> entries_;
  int64_t blocks_ = 0;
};

}  // namespace zerodrift::gpu
