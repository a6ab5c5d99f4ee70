// rollouts.jsonl has a line for each completion, and losses.jsonl one for each call of loss_func.
#pragma once

#include "io/indexed_log.h"
#include "sources/rollouts/batch.h"

namespace zerodrift {

inline constexpr const char* kRolloutsLog = "rollouts.jsonl";
inline constexpr const char* kLossesLog = "losses.jsonl";

// Writes the whole batch, whose `groups` were trained on by `step`. A line's step is the first that
// trains on its group.
void append_rollouts(const Path& run_folder, const GradedBatch& graded, int64_t step, Range groups);
void append_loss(const Path& run_folder, const UserLoss& loss, int64_t step);

// A batch as the log has it.
struct LoggedBatch {
  std::vector<TrajectoryGroup> groups;
  std::vector<MaybeReward> rewards;  // weighted and summed
  Scores by_function;                // only if the advantages need them
  PerToken advantages;               // only advantage_func's
  std::vector<int64_t> places;       // only under dynamic sampling
};

// Leaves out a last line that is unfinished.
class RolloutLogReader {
 public:
  explicit RolloutLogReader(const Path& run_folder);

  // Empty if the run did not reach it. Any thread may call it.
  LoggedBatch batch(int64_t index) const;
  // What loss_func returned for the update that followed `step` others.
  std::optional<LossOutput> loss(int64_t step) const;

 private:
  IndexedLog rollouts_;
  IndexedLog losses_;
};

}  // namespace zerodrift
