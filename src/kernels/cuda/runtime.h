// What the kernels' host code needs of a GPU. A process uses one, and all its threads queue work
// on one stream, so memory may be released as soon as its last use is queued.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace zerodrift::gpu {

// The first call of any of these opens the GPU, or throws InputError.
int multiprocessors();
int64_t free_bytes();

// Aligned to at least 16 bytes. Throws RunError if the GPU is full.
void* allocate(int64_t bytes);
void release(void* address) noexcept;

// The host's side of a copy is free for other use when the call returns.
void copy_in(void* to, const void* from, int64_t bytes);
void copy_out(void* to, const void* from, int64_t bytes);
void copy_within(void* to, const void* from, int64_t bytes);
void fill_zero(void* to, int64_t bytes);

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
};

// `arguments` points to each of the kernel's parameters.
void enqueue(const void* kernel, const Grid& grid, void** arguments);

// Indices, job lists and results that live on the GPU for one call.
template <class T>
class Array {
 public:
  explicit Array(int64_t size) : size_(size), data_(static_cast<T*>(allocate(bytes()))) {}
  explicit Array(std::span<const T> values) : Array(std::ssize(values)) {
    copy_in(data(), values.data(), bytes());
  }

  T* data() const { return data_.get(); }
  void read(std::span<T> to) const { copy_out(to.data(), data(), bytes()); }
  std::vector<T> read() const {
    std::vector<T> values(size_);
    read(values);
    return values;
  }

 private:
  struct Release {
    void operator()(T* address) const { release(address); }
  };

  int64_t bytes() const { return size_ * int64_t{sizeof(T)}; }

  int64_t size_;
  std::unique_ptr<T, Release> data_;
};

}  // namespace zerodrift::gpu
