// The CUDA runtime, as far as we use it; kernels go through queue.h. A process uses one, and all
// its threads queue work on one stream, so memory may be released as soon as its last use is
// queued.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace zerodrift::gpu {

// The first call of any of these opens the GPU, or throws InputError.
int multiprocessors();
int64_t free_bytes();

// Aligned to at least 16 bytes. Throws RunError if the GPU is full.
void* allocate(int64_t bytes);
void release(void* address) noexcept;
// Page-locked host memory.
void* allocate_pinned(int64_t bytes);
void release_pinned(void* address) noexcept;

// The host's side of a copy is free for other use when the call returns.
void copy_in(void* to, const void* from, int64_t bytes);
void copy_out(void* to, const void* from, int64_t bytes);
void copy_within(void* to, const void* from, int64_t bytes);
void fill_zero(void* to, int64_t bytes);
// To or from pinned memory, which must be left alone until the next synchronize().
void copy_pinned(void* to, const void* from, int64_t bytes);
void synchronize();

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;

  bool operator==(const Grid&) const = default;
};

struct Launch {
  const void* kernel = nullptr;
  Grid grid;
  std::span<void*> arguments;  // the address of each of the kernel's parameters
};

void enqueue(const Launch& launch);

// Launches that run in order, and are queued by one call. Arguments are copied as they are given.
class Graph {
 public:
  Graph();
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // Only before the first launch().
  void add(const Launch& launch);
  // Only after it, and with the kernel that was added in that place.
  void update(size_t index, const Launch& launch);
  void launch();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerodrift::gpu
