#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "model/companion_files.h"
#include "policy/master.h"
#include "policy/versions.h"

namespace zerodrift {

// A change of the master weights that has been checked, and has the memory that it needs.
struct PreparedUpdate {
  std::vector<ParameterId> changed;
  std::function<void(MasterWeights&)> commit;  // leaves a held tensor for each changed parameter
};

// An update named a version that is not above the live one.
class VersionTaken : public InputError {
 public:
  using InputError::InputError;
};

// One worker's share of a model.
struct Placement {
  using Choice = std::function<bool(ParameterId)>;
  Choice owns = [](ParameterId) { return true; };   // the master weights
  Choice keeps = [](ParameterId) { return true; };  // in its snapshots
};

// One worker's master weights, the versions published from them, and the lock under which either
// changes. Thread-safe.
class PolicyStore {
 public:
  // Loads version 0. With `training`, the trained parameters' master weights stay in memory.
  PolicyStore(std::shared_ptr<Device> device, const Model& model, const Path& folder,
              Precision precision, bool training, int threads, const Placement& placement = {});

  Device& device() const { return *device_; }
  const Model& model() const { return model_; }
  Precision precision() const { return precision_; }
  MemoryBudget& budget() const { return budget_; }
  CompanionFiles& companions() { return companions_; }
  const CompanionFiles& companions() const { return companions_; }

  Versions& versions() { return versions_; }
  const Versions& versions() const { return versions_; }
  std::shared_ptr<const Snapshot> snapshot() const { return versions_.snapshot(); }
  int64_t version() const { return versions_.version(); }
  Digest digest() const { return versions_.digest(); }

  // No other thread changes the weights while this is held. Readers of snapshots go on.
  std::unique_lock<std::recursive_mutex> lock() const { return std::unique_lock(update_mutex_); }
  // Both run body(master) under that lock.
  template <class Body>
  auto with_master(const Body& body) const {
    const auto held = lock();
    return body(master_);
  }
  template <class Body>
  auto edit_master(const Body& body) {
    const auto held = lock();
    return body(master_);
  }

  // Runs `update` under the lock, once it is known that `version` is above the live one.
  void as_update(int64_t version, const std::function<void()>& update);

  // From a commit until its version is live, the master weights belong to no version. `why` says so
  // to the user if it comes to nothing, and null ends that state.
  void set_unpublished(const char* why);
  // Throws RunError in that state.
  void check_published() const;

 private:
  std::shared_ptr<Device> device_;
  const Model& model_;
  Precision precision_;
  CompanionFiles companions_;
  mutable MemoryBudget budget_;
  Versions versions_;

  mutable std::recursive_mutex update_mutex_;  // guards the rest; taken before any lease
  MasterWeights master_;
  bool updating_ = false;
  const char* unpublished_ = nullptr;
};

}  // namespace zerodrift
