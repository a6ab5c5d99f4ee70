#pragma once

#include <memory>
#include <optional>

#include "plan/planner.h"
#include "policy/policy_store.h"
#include "zerodrift/policy.h"

namespace zerodrift {

// A model with its device and memory planner, before and after its weights are loaded.
struct Engine {
  // Reads no weights. The folder holds a model or an adapter.
  Engine(Path model_folder, const Options& options);

  void load(const Options& options, bool training);
  const Path& weights_folder() const {
    return model.adapters() ? model.adapters().spec().base : folder;
  }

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
