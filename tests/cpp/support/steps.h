#pragma once

#include <string>

#include "rollout/data_order.h"
#include "support/rig.h"
#include "train/stepper.h"

namespace zerodrift::test {

// A rig's training loop, a step at a time and without a run's files.
class Steps {
 public:
  using Rewarder = decltype(RolloutSource::reward);

  explicit Steps(Rig& rig, Rewarder reward = tiny_reward, Dataset dataset = tiny_dataset());

  StepResult step() { return stepper_.step(); }
  // Stands for the version, the weights, what is published of them, the moments and the step.
  std::string fingerprint();

 private:
  Rig& rig_;
  Dataset dataset_;
  DataOrder data_;
  Snapshot reference_;
  StopFlag never_;
  Stepper stepper_;
};

}  // namespace zerodrift::test
