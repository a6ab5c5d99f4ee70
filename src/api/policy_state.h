#pragma once

#include <memory>
#include <optional>

#include "plan/planner.h"
#include "policy/policy_store.h"
#include "zerodrift/policy.h"

namespace zerodrift {

// A model with its device and memory planner, before and after its weights are loaded.
struct Engine {
  // Reads config.json only.
  Engine(Path model_folder, const Options& options);

  void load(const Options& options, bool training);

  Path folder;
  std::shared_ptr<Device> device;
  Model model;
  Planner planner;
  std::optional<PolicyStore> store;
};

struct Policy::State : Engine {
  using Engine::Engine;
};

}  // namespace zerodrift
