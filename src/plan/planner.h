// Chooses how to cut work up so that it fits in memory, before any of it is done.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/storage.h"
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

  MemoryPlan training(const Options& options, const Workload& work, const RankLayout& layout,
                      int64_t rank) const;
  // The same, for one process.
  MemoryPlan training(const Options& options, const Workload& work) const;
  // For loading the model without training it.
  MemoryPlan loading() const;
  // The same, with a service that has the rest of the memory.
  MemoryPlan serving(const Options& options) const;
  // For one call, beside `resident` bytes of tensors and the scratch of the plan that is in force.
  MemoryPlan inference(Task task, const LimitOverrides& overrides, const Workload& work,
                       int64_t resident, const MemoryPlan& in_force) const;

 private:
  int64_t stored_bytes(ParameterId id, bool training) const;
  int64_t reference_bytes(ParameterId id, const RankLayout& layout) const;
  void add_training_state(const Options& options, const RankLayout& layout, int64_t rank,
                          MemoryPlan& plan) const;
  void add_steps(const Options& options, const Workload& work, const RankLayout& layout,
                 int64_t rank, MemoryPlan& plan) const;
  void add_service(const Options& options, int64_t sequences, int64_t room, int64_t old_version,
                   MemoryPlan& plan) const;
  Workload::Transfers stage_transfers(const Options& options, const RankLayout& layout) const;
  int64_t publication(const RankLayout& layout, int64_t rank) const;
  int64_t transfer_batch() const;
  int64_t widest_parameter() const;
  MemoryPlan start(const Workload& work, int64_t least_scratch = 0) const;

  const Model& model_;
  const Device& device_;
  Precision precision_;
  Costs costs_;
  std::vector<StoredForm> forms_;  // by ParameterId
  int64_t file_buffers_ = 0;
  int64_t threads_;
  std::optional<int64_t> gpu_free_;
  int64_t process_bytes_;
  int64_t limit_;
  bool stated_limit_;
};

}  // namespace zerodrift
