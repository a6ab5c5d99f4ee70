#pragma once

#include <optional>

#include "learn/losses/adaptive_entropy.h"
#include "sources/batch_source.h"
#include "sources/rollouts/pipeline.h"

namespace zerodrift {

// Batches of the policy's own rollouts, with advantages from their rewards.
class RolloutSource : public BatchSource {
 public:
  RolloutSource(Executor& executor, const Options& options, RolloutTask task, int64_t total_steps,
                const StopFlag& stop);

  TrainingBatch next(int64_t step) override;
  // The parity check, if the update is on-policy.
  void check(const BackwardResult& result) override;
  void confirm() override;
  BatchReport finish(BackwardResult& result) override;
  void refused() override;
  void write_log(const Path& run_folder, int64_t step) const override;

  void settle() override { pipeline_.await_rewards(); }
  void abandon() override { pipeline_.abandon_episodes(); }
  void save(const Path& checkpoint, int64_t steps, Json& counters) override;
  void load(const Path& checkpoint, const Json& counters) override;

  // Has the loaded batches rewarded anew.
  void forget_rewards() { pipeline_.forget_rewards(); }
  // The whole batch that the latest step took its groups from.
  const GradedBatch& current() const { return current_.value(); }

 private:
  std::span<const TrajectoryGroup> current_groups() const;
  void add_reference_logprobs(int64_t step, const Filter& filter, TrainingBatch& batch);
  void add_user_loss(int64_t step, const Filter& filter, TrainingBatch& batch);

  Executor& executor_;
  const Options& options_;
  RolloutPipeline pipeline_;
  std::optional<GradedBatch> current_;
  Range groups_;            // those of it that the step trains on
  bool first_use_ = false;  // no earlier step trained on it
  int64_t tokens_seen_ = 0;
  std::optional<AdaptiveEntropy> adaptive_entropy_;
  int64_t reference_syncs_ = 0;  // how often the KL reference has moved
  // What loss_func returned for the step, and the version whose log-probs it saw.
  UserLoss user_loss_;
  std::optional<int64_t> user_loss_version_;
};

}  // namespace zerodrift
