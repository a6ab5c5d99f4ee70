#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "sequence/serialise.h"
#include "sources/rollouts/advantages.h"
#include "sources/rollouts/parity_check.h"
#include "zerodrift/hooks.h"

namespace zerodrift {

// How dynamic sampling came by a batch's groups.
struct Refill {
  int64_t tries = 0;
  std::vector<int64_t> places;  // of each group, among all that were drawn for the batch
  std::vector<ScoredGroup> discarded;
};

// A rollout on its way from the generator to the learner.
struct Batch {
  int64_t index = 0;
  SampledGroups rollout;
  // The groups that have passed the parity check under the rollout's own version, and its result.
  std::set<int64_t> checked_groups;
  std::optional<Drift> drift;
  std::optional<Scores> rewards;
  bool recorded = false;  // it is in rollouts.jsonl
  std::optional<Refill> refill;
  PerToken advantages;  // advantage_func's, once it has been asked

  void forget_rewards() {
    rewards.reset();
    advantages.clear();
  }
};

// The groups of a batch that has been rewarded. `step` is that of ScoredGroup.
std::vector<ScoredGroup> scored_groups(const Batch& batch, int64_t step, const Options& options);

// A batch, and what its rewards come to.
struct GradedBatch {
  GradedBatch(std::shared_ptr<Batch> rewarded, const Options& options);

  std::shared_ptr<Batch> batch;
  std::vector<MaybeReward> rewards;  // by completion
  bool decoupled;  // the advantages depend on each function's reward, and not only on their sum
  // By group, then completion. Where its tokens have their own, a completion has their mean.
  std::vector<std::vector<double>> advantages;
  ByToken<double> token_advantages;  // empty unless some do
};

// A line of a checkpoint's batches.jsonl.
void to_json(Json& json, const Batch& batch);
void from_json(const Json& json, Batch& batch);
void to_json(Json& json, const ScoredGroup& group);
void from_json(const Json& json, ScoredGroup& group);

inline Json json_or_null(const std::optional<double>& value) {
  return value ? Json(*value) : Json();
}
inline std::optional<double> number_or_none(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

}  // namespace zerodrift
