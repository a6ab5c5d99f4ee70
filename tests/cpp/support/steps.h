#pragma once

#include <memory>
#include <string>

#include "sources/training_data.h"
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
  Rollout rollout() const;
  // Stands for the version, the weights, what is published of them, the moments and the step.
  std::string fingerprint();

 private:
  Rig& rig_;
  Dataset dataset_;
  Callbacks callbacks_;
  std::unique_ptr<TrainingData> data_;
  StopFlag never_;
  std::unique_ptr<BatchSource> source_;
  TrainingLoop loop_;
};

}  // namespace zerodrift::test
