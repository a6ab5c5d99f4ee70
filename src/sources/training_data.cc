#include "sources/training_data.h"

#include "learn/losses/supervised.h"
#include "sources/examples/example_data.h"
#include "sources/rollouts/prompt_data.h"

namespace zerodrift {

void check_training_options(const Options& options, const Model& model) {
  is_supervised(options) ? check_supervised_options(options)
                         : check_rollout_options(options, model);
  check_loss_options(options, model.spec());
  if (model.quantizes_base() && !model.adapters()) {
    fail("quantize_base nf4 needs LoRA, since 4-bit weights cannot be trained; set lora_r");
  }
}

std::unique_ptr<TrainingData> make_training_data(const Dataset& dataset, const Options& options,
                                                 const Model& model) {
  check_training_options(options, model);
  if (is_supervised(options)) {
    if (!dataset.prompts.empty())
      fail("loss_type {} trains on examples, not prompts", options.loss_type);
    if (dataset.environment) fail("loss_type {} has no use for an environment", options.loss_type);
    return std::make_unique<ExampleData>(dataset.examples, options, model.spec());
  }
  if (!dataset.examples.empty())
    fail("examples need loss_type nll or dft, not {}", options.loss_type);
  return std::make_unique<PromptData>(dataset.prompts, options, model.spec(), dataset.environment,
                                      dataset.agent);
}

}  // namespace zerodrift
