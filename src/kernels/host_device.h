#pragma once

#include <algorithm>
#include <memory>

#include "kernels/device.h"

namespace zerodrift {

// What is common to the devices whose tensors live in this process.
class HostDevice : public Device {
 public:
  using Device::Device;

  bool shares_host_memory() const override { return true; }
  Buffer allocate(int64_t bytes) override { return arena_->allocate(bytes); }
  void limit_memory(int64_t bytes) override { arena_->set_limit(bytes); }
  MemoryUse memory_use() const override { return arena_->use(); }

  void upload_bytes(std::span<const std::byte> from, const Tensor& to) override {
    ZD_CHECK(std::ssize(from) == to.bytes());
    std::copy(from.begin(), from.end(), to.address());
  }
  void download_bytes(const Tensor& from, std::span<std::byte> to) override {
    ZD_CHECK(from.bytes() == std::ssize(to));
    std::copy_n(from.address(), from.bytes(), to.begin());
  }
  void copy(const Tensor& from, const Tensor& to) override {
    ZD_CHECK(from.size() == to.size() && from.dtype() == to.dtype());
    std::copy_n(from.address(), from.bytes(), to.address());
  }
  void clear(const Tensor& tensor) override {
    std::fill_n(tensor.address(), tensor.bytes(), std::byte{});
  }

  // The host can read the sort, so these come down to route() and linear().
  void route_and_sort(const Routing& routing, const SortedSlots& sorted,
                      Precision precision) override;
  void grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                      Precision precision) override;

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
};

}  // namespace zerodrift
