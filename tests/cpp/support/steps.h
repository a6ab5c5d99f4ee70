#pragma once

#include <string>

#include "sources/rollouts/prompt_data.h"
#include "sources/rollouts/rollout_source.h"
#include "support/rig.h"
#include "train/training_loop.h"

namespace zerodrift::test {

// A rig's training loop, a step at a time and without a run's files.
class Steps {
 public:
  using Rewarder = decltype(Callbacks::reward);

  explicit Steps(Rig& rig, Rewarder reward = tiny_reward, Dataset dataset = tiny_dataset());

  StepResult step() { return loop_.step(); }
  // The one that the last step trained on.
  Rollout rollout() const { return to_rollout(source_.current().batch->rollout); }
  // Stands for the version, the weights, what is published of them, the moments and the step.
  std::string fingerprint();

 private:
  Rig& rig_;
  Dataset dataset_;
  PromptData data_;
  StopFlag never_;
  RolloutSource source_;
  TrainingLoop loop_;
};

}  // namespace zerodrift::test
