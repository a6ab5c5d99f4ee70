#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rollout/advantages.h"
#include "rollout/pipeline.h"
#include "train/local_crew.h"
#include "train/schedule.h"

namespace zerodrift {

// A batch, and what its rewards come to.
struct GradedBatch {
  GradedBatch(std::shared_ptr<Batch> scored, const Options& options);

  std::shared_ptr<Batch> batch;
  std::vector<MaybeReward> rewards;             // by completion
  std::vector<std::vector<double>> advantages;  // by group, then completion
};

struct StepResult {
  int64_t step = 0;  // from 1
  int64_t policy_version = 0;
  std::string weights_digest;
  GradedBatch graded;
  Range groups;    // those of the batch that were trained on
  bool first_use;  // of the batch
  Lesson lesson;   // its metrics are all of the step's numbers
};

// Makes a run's updates, and holds all that they depend on besides the weights.
class Stepper {
 public:
  Stepper(const RunSetup& setup, RolloutSource source, RunLength length);

  int64_t steps_done() const { return steps_; }

  // One whole update. If it throws, the weights, the moments and the step count are as they were.
  StepResult step();

  void await_rewards() { pipeline_.await_rewards(); }
  void forget_rewards() { pipeline_.forget_rewards(); }
  // Writes the moments and the rollouts in flight, and returns the counters.
  Json write_state(const Path& folder);
  // Goes back to that state, and to the weights beside it, which must have `digest`.
  void read_state(const Path& folder, const Json& counters, int64_t version,
                  const std::string& digest);

 private:
  std::optional<StepResult> try_step();
  std::vector<Example> examples(const GradedBatch& graded, Range groups) const;

  RunSetup setup_;
  RunLength length_;
  std::unique_ptr<Crew> own_crew_;
  Crew& crew_;
  RolloutPipeline pipeline_;
  int64_t steps_ = 0;
  int64_t tokens_seen_ = 0;
  std::string step_digest_;  // of the weights that the last step made
};

// Throws InputError if the options cannot be trained with.
void check_training_options(const Options& options, const ModelSpec& spec);

}  // namespace zerodrift
