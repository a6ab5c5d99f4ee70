// How work reaches the GPU. Most goes straight to the stream. Inside a StepGraph's run(), this
// thread's launches are held back, and then go as one CUDA graph; see step_graph.cu.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/runtime.h"
#include "kernels/device.h"

namespace zerodrift::gpu {

std::unique_ptr<StepGraph> new_step_graph();

// Whether this thread's launches are being held back.
bool is_recording();
// Queues those that are, and lets the rest of the step go straight to the stream. It must precede
// any direct use of runtime.h that they could depend on.
void stop_recording();

// `sizes` are those of the arguments.
void submit(const Launch& launch, std::span<const size_t> sizes);

// Uninitialised memory on the GPU.
Buffer take_memory(int64_t bytes);
Buffer upload_table(std::span<const std::byte> values);
// Inside a step, `to` may be written as late as its end.
void download_later(const Buffer& from, std::span<std::byte> to);

// Indices, job lists and results that live on the GPU for one call.
template <class T>
class Array {
 public:
  explicit Array(int64_t size) : size_(size), buffer_(take_memory(size * int64_t{sizeof(T)})) {}
  explicit Array(std::span<const T> values)
      : size_(std::ssize(values)), buffer_(upload_table(std::as_bytes(values))) {}

  T* data() const { return reinterpret_cast<T*>(buffer_.get()); }
  void read(std::span<T> to) const {
    stop_recording();
    copy_out(to.data(), data(), size_ * int64_t{sizeof(T)});
  }
  std::vector<T> read() const {
    std::vector<T> values(size_);
    read(values);
    return values;
  }
  void read_later(std::span<T> to) const { download_later(buffer_, std::as_writable_bytes(to)); }

 private:
  int64_t size_;
  Buffer buffer_;
};

}  // namespace zerodrift::gpu
