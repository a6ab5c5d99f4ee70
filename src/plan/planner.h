// Chooses how to cut work up so that it fits in memory, before any of it is done.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/costs.h"
#include "plan/memory_plan.h"
#include "plan/rank_layout.h"

namespace zerodrift {

enum class Task : uint8_t { kGenerate, kScore };

class Planner {
 public:
  // Made before the weights load: it notes what the process holds without them, and how `folder`
  // stores them. The machine's free memory is divided among `processes`.
  Planner(const Model& model, const Device& device, const Options& options, const Path& folder = {},
          int64_t processes = 1);

  MemoryPlan training(const Options& options, const Workload& work) const;
  MemoryPlan training(const Options& options, const Workload& work, const RankLayout& layout,
                      int64_t rank) const;
  // For loading the model without training it.
  MemoryPlan loading() const;
  // For one call, beside the `held` bytes that the device has allocated.
  MemoryPlan inference(Task task, const Options& options, const Workload& work, int64_t held) const;

 private:
  int64_t weight_bytes(ParameterId id, bool training) const;
  int64_t snapshot_bytes(bool trained, bool training) const;
  int64_t stage_transfers(const Options& options, const RankLayout& layout, int64_t rank) const;
  int64_t trained_bytes() const;
  int64_t widest_parameter() const;
  MemoryPlan start(const Workload& work) const;

  const Model& model_;
  const Device& device_;
  Costs costs_;
  Precision precision_;
  std::vector<bool> stored_narrow_;  // by ParameterId
  int64_t adapter_buffers_ = 0;
  int64_t threads_;
  std::optional<int64_t> gpu_free_;
  int64_t process_bytes_;
  int64_t limit_;
  bool stated_limit_;
};

}  // namespace zerodrift
