// Teaches a model to answer two token ids with the larger one. It needs no tokenizer, so any
// supported model with at least 11 tokens will do.
//
//   train MODEL_FOLDER OUTPUT_FOLDER

#include <zerodrift/trainer.h>

#include <algorithm>
#include <iostream>

namespace {

namespace zd = zerodrift;

zd::Dataset all_pairs() {
  zd::Dataset dataset;
  for (int32_t a = 1; a <= 10; ++a) {
    for (int32_t b = 1; b <= 10; ++b) dataset.prompts.push_back({a, b});
  }
  return dataset;
}

zd::Reward correctness(const zd::Rollout& rollout) {
  zd::Reward reward{.name = "correct"};
  for (const zd::Group& group : rollout.groups) {
    for (const zd::Completion& completion : group.completions) {
      reward.values.emplace_back(completion.tokens[0] == std::ranges::max(group.prompt) ? 1 : 0);
    }
  }
  return reward;
}

int percent_correct(const zd::Policy& policy, const zd::Dataset& dataset, zd::Options options) {
  options.temperature = 0;
  options.num_generations = 1;
  const auto values = correctness(policy.generate(dataset.prompts, options)).values;
  return static_cast<int>(100 * std::ranges::count(values, 1.0) / std::ssize(values));
}

void train(const std::string& model_folder, const std::string& output_folder) {
  zd::Options options;
  options.output_dir = output_folder;
  options.max_steps = 100;
  options.prompts_per_step = 25;
  options.num_generations = 16;
  options.max_completion_length = 1;
  options.learning_rate = 2e-3;
  options.entropy_coef = 0.1;

  zd::Callbacks callbacks;
  callbacks.reward = [](const zd::Rollout& rollout, int64_t /*step*/) {
    return zd::Scores{.rewards = {correctness(rollout)}};
  };

  const zd::Dataset dataset = all_pairs();
  zd::Trainer trainer(model_folder, options, dataset);
  std::cout << "before: " << percent_correct(trainer.policy(), dataset, options) << "%\n";
  const zd::Outcome outcome = trainer.train(callbacks);
  std::cout << "after: " << percent_correct(trainer.policy(), dataset, options) << "%\n";
  std::cout << "weights digest: " << outcome.weights_digest << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: train MODEL_FOLDER OUTPUT_FOLDER\n";
    return 2;
  }
  try {
    train(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
