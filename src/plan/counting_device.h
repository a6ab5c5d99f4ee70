#pragma once

#include <memory>

#include "kernels/device.h"

namespace zerodrift {

// A device that computes nothing and owns nothing, and counts what would have been allocated.
// Running the real layers on it tells the planner what they cost. Its routers deal tokens to the
// experts in turn.
class CountingDevice : public Device {
 public:
  // Counts what `real` would allocate.
  explicit CountingDevice(const Device& real)
      : stages_operands_(real.stages_operands()), adds_products_(real.adds_products()) {}

  bool adds_products() const override { return adds_products_; }
  Buffer allocate(int64_t bytes) override;
  void limit_memory(int64_t /*bytes*/) override {}
  MemoryUse memory_use() const override { return use_; }
  void reset_peak() { use_.peak = use_.live; }
  // The most that were ever live at once.
  int64_t most_buffers() const { return most_buffers_; }
  int64_t buffers() const { return buffers_; }
  void upload_bytes(std::span<const std::byte> /*from*/, const Tensor& /*to*/) override {}
  void download_bytes(const Tensor& /*from*/, std::span<std::byte> /*to*/) override {}
  void copy(const Tensor& /*from*/, const Tensor& /*to*/) override {}
  void clear(const Tensor& /*tensor*/) override {}

#include "kernels/kernel_list.inc"
  void grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                      Precision precision) override;
  void route_and_sort(const Routing& /*routing*/, const SortedSlots& /*sorted*/,
                      Precision /*precision*/) override {}

 private:
  // Counts the staged copies of operands(item), for all items at once.
  template <class Items, class Operands>
  void stage(const Items& items, const Operands& operands);

  bool stages_operands_;
  bool adds_products_;
  MemoryUse use_;
  int64_t buffers_ = 0;
  int64_t most_buffers_ = 0;
  std::byte nowhere_{};
};

}  // namespace zerodrift
