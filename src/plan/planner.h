// Chooses how to cut work up so that it fits in memory, before any of it is done.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "plan/costs.h"
#include "plan/rank_layout.h"

namespace zerodrift {

struct MemoryPlan {
  WorkLimits limits;
  std::vector<std::pair<std::string, int64_t>> parts;  // they add up to the peak
  int64_t peak = 0;         // of the process; if it does not fit, the least that would do
  int64_t tensor_peak = 0;  // the part of it that the device allocates
  int64_t limit = 0;        // max_memory, or what the machine has free
  bool stated_limit = false;
  int64_t activations = 0;  // the sweep's part
  bool on_gpu = false;      // all of it is the GPU's memory, and the host's is not planned

  bool fits() const { return peak <= limit; }
  // Throws InputError if it does not fit.
  void check() const;
  // Checks, and then holds the device to a stated limit.
  void enforce(Device& device) const;
};

enum class Task : uint8_t { kGenerate, kScore };

// The workload of a training run whose longest prompt has this length.
Workload training_workload(const Options& options, int64_t prompt_length);

// The workload of scoring these groups. Throws InputError for a token that cannot be scored.
Workload checked_workload(std::span<const Group> groups, const ModelSpec& spec,
                          const Filter& filter);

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
  WorkLimits fit_sweep(const Options& options, const Workload& work, int64_t room,
                       bool learning) const;
  void fit_sampler(const Options& options, const Workload& work, int64_t room,
                   WorkLimits& limits) const;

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
