#pragma once

#include <algorithm>
#include <memory>

#include "kernels/device.h"

namespace zerodrift {

// The memory half of a device whose tensors live in this process.
class HostDevice : public Device {
 public:
  bool shares_host_memory() const override { return true; }
  Buffer allocate(int64_t bytes) override { return arena_->allocate(bytes); }
  void limit_memory(int64_t bytes) override { arena_->set_limit(bytes); }
  MemoryUse memory_use() const override { return arena_->use(); }

  void upload(std::span<const float> from, const Tensor& to) override {
    ZD_CHECK(std::ssize(from) == to.size());
    std::copy(from.begin(), from.end(), to.data());
  }
  void download(const Tensor& from, std::span<float> to) override {
    ZD_CHECK(from.size() == std::ssize(to));
    std::copy_n(from.data(), from.size(), to.begin());
  }
  void copy(const Tensor& from, const Tensor& to) override {
    ZD_CHECK(from.size() == to.size());
    std::copy_n(from.data(), from.size(), to.data());
  }
  void clear(const Tensor& tensor) override { std::fill_n(tensor.data(), tensor.size(), 0.0F); }

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace zerodrift
