#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "policy/policy_store.h"
#include "rollout/batch.h"

namespace zerodrift {

// Holds the scored batch that is being trained on, for as long as it is fresh: while
// 0 <= live version - its version <= the allowed lag. A rollout from a future version is a
// RunError wherever it is offered. Thread-safe.
class RolloutCache {
 public:
  RolloutCache(const PolicyStore& policy, int64_t max_lag) : policy_(policy), max_lag_(max_lag) {}

  // False, and counted as a drop, if it is stale.
  bool accept(const Rollout& rollout);

  // The check and the insert are one step, between which no version can be published. `between`
  // runs there, for tests to prove it.
  bool insert(std::shared_ptr<Batch> batch, const std::function<void()>& between = {});

  // Batch `index`, if it is held and still fresh. A stale one is dropped.
  std::shared_ptr<Batch> reuse(int64_t index);

  // Whatever is held, fresh or not.
  std::shared_ptr<Batch> peek() const;
  int64_t dropped() const;
  void reset(int64_t dropped);

 private:
  bool accept(const Rollout& rollout, int64_t live);

  const PolicyStore& policy_;
  int64_t max_lag_;
  mutable std::mutex mutex_;  // taken inside the policy's
  std::shared_ptr<Batch> held_;
  int64_t dropped_ = 0;
};

}  // namespace zerodrift
