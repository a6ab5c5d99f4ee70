#pragma once

#include <span>

#include "sources/data_order.h"
#include "sources/rollouts/pipeline.h"
#include "sources/training_data.h"

namespace zerodrift {

// Throws InputError if the options cannot be sampled and learned with.
void check_rollout_options(const Options& options, const Model& model);

// The prompts of a GRPO run.
class PromptData : public TrainingData {
 public:
  // Throws InputError if the usable prompts do not fill one batch.
  PromptData(std::span<const Tokens> prompts, const Options& options, const ModelSpec& spec,
             std::shared_ptr<Environment> environment = nullptr,
             std::shared_ptr<Agent> agent = nullptr);

  int64_t longest() const override;
  int64_t steps_per_epoch() const override;
  std::vector<std::string> check(const Callbacks& callbacks, int64_t total_steps) const override;
  std::unique_ptr<BatchSource> make_source(Executor& executor, const Callbacks& callbacks,
                                           int64_t total_steps, const StopFlag& stop) override;

  // It keeps copies of the callbacks that it needs.
  RolloutTask task(const Callbacks& callbacks);

 private:
  std::vector<int64_t> ask_rows(const Hooks& hooks, const PromptRequest& request) const;

  std::span<const Tokens> prompts_;
  const Options& options_;
  std::vector<int64_t> rows_;  // those that are not too long, in order
  DataOrder order_;
  // One of these is set if the completions are episodes.
  std::shared_ptr<Environment> environment_;
  std::shared_ptr<Agent> agent_;
};

}  // namespace zerodrift
