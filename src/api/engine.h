#pragma once

#include <memory>
#include <optional>

#include "executor/executor.h"
#include "zerodrift/policy.h"

namespace zerodrift {

// All that stands behind a Policy: a model on a device, its plan, its weights and its executor.
// They come into being in that order, so that bad input is refused before any weight is read.
struct Engine {
  // Reads the config alone. The folder holds a model or an adapter.
  Engine(Path model_folder, Options given, std::shared_ptr<Communicator> ranks = single_process());

  static Engine& of(const Policy& policy);

  // Each makes the plan, and throws InputError if it does not fit.
  void plan_inference();
  void plan_training(const Workload& work);
  // Collective. Loads this rank's share of the weights under that plan.
  void load();

  const Path& weights_folder() const {
    return model.adapters() ? model.adapters().spec().base : folder;
  }

  Path folder;
  Options options;
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Device> device;
  Model model;
  Planner planner;
  bool trains = false;
  std::optional<RankLayout> layout;
  MemoryPlan plan;
  StopFlag stop;
  std::optional<PolicyStore> store;
  std::optional<Executor> executor;

 private:
  std::string lora_advice(const Workload& work) const;
  std::string service_advice() const;
};

struct Policy::State : Engine {
  using Engine::Engine;
};

}  // namespace zerodrift
