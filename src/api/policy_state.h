#pragma once

#include <memory>
#include <optional>

#include "plan/planner.h"
#include "policy/policy_store.h"
#include "ranks/job.h"
#include "zerodrift/policy.h"

namespace zerodrift {

// A model with its device and memory planner, before and after its weights are loaded.
struct Engine {
  // Reads no weights. The folder holds a model or an adapter. `processes` share this machine.
  Engine(Path model_folder, const Options& options, int processes = 1);

  void load(const Options& options, bool training, const Placement& placement = {});
  // The limits for sampling from these groups' prompts, beside what the device holds now.
  WorkLimits plan_sampling(const Options& options, std::span<const Group> groups) const;

  // Runs `lead` and returns its result. Among ranks, all must call it: rank 0 runs `lead`, which
  // may use the job's director, and the others serve it meanwhile.
  template <class Lead>
  auto together(const std::string& name, const Lead& lead) {
    if (!job) return lead();
    return decode<decltype(lead())>(job->command.together(name, [&] { return encode(lead()); }));
  }
  const Path& weights_folder() const {
    return model.adapters() ? model.adapters().spec().base : folder;
  }

  Path folder;
  std::shared_ptr<Device> device;
  Model model;
  Planner planner;
  std::optional<PolicyStore> store;
  std::unique_ptr<Job> job;  // if this process is one of many ranks
};

struct Policy::State : Engine {
  using Engine::Engine;
};

}  // namespace zerodrift
