#pragma once

#include <memory>

#include "kernels/device.h"

namespace zerodrift::gpu {

// Tensors live in the GPU's memory. A call queues its kernels and returns, unless it has results
// for the host.
class CudaDevice : public Device {
 public:
  CudaDevice(Arithmetic arithmetic, int multiprocessors);

  int multiprocessors() const { return multiprocessors_; }

  std::unique_ptr<StepGraph> make_step_graph() override;
  bool stages_operands() const override { return uses_tensor_cores(); }
  Buffer allocate(int64_t bytes) override;
  Buffer allocate_pinned(int64_t bytes) override;
  void synchronize() override;
  void limit_memory(int64_t bytes) override;
  MemoryUse memory_use() const override;
  std::optional<int64_t> own_free_memory() const override;
  void upload_bytes(std::span<const std::byte> from, const Tensor& to) override;
  void download_bytes(const Tensor& from, std::span<std::byte> to) override;
  void copy(const Tensor& from, const Tensor& to) override;
  void copy_all(std::span<const Copy> copies) override;
  void clear(const Tensor& tensor) override;

#include "kernels/kernel_list.inc"
  void grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                      Precision precision) override;
  void route_and_sort(const Routing& routing, const SortedSlots& sorted,
                      Precision precision) override;

 private:
  class Ledger;

  std::shared_ptr<Ledger> ledger_;
  int multiprocessors_;
};

}  // namespace zerodrift::gpu
