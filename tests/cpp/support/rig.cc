#include "support/rig.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "model/adapter_config.h"
#include "policy/editor.h"
#include "support/dice.h"
#include "support/models.h"
#include "support/steps.h"

namespace zerodrift::test {

Options tiny_options() {
  return {.max_steps = 3,
          .prompts_per_step = 2,
          .num_generations = 3,
          .max_completion_length = 12,
          .learning_rate = 1e-2,
          .lr_scheduler_type = "constant",
          .weight_decay = 0.1,
          .threads = 1};
}

Options with_adapters(Options options, bool adapted) {
  if (adapted) {
    options.lora_r = 3;
    options.lora_alpha = 5;
  }
  return options;
}

Options in_mode(Options options, const std::string& mode) {
  const bool is_dtype = mode == "float32" || mode == "bfloat16";
  options.dtype = is_dtype ? mode : "bfloat16";
  options.arithmetic = is_dtype ? "portable" : mode;
  return options;
}

Dataset tiny_dataset(const std::vector<int64_t>& lengths) {
  Dice dice(7);
  Dataset dataset;
  for (const int64_t length : lengths) {
    dataset.prompts.push_back(dice.indices(length, kTinyVocabulary));
  }
  return dataset;
}

Options supervised_options() {
  Options options = tiny_options();
  options.loss_type = "nll";
  options.prompts_per_step = 4;
  options.num_generations = Options().num_generations;
  options.max_completion_length = Options().max_completion_length;
  return options;
}

Dataset tiny_examples(const std::vector<int64_t>& lengths) {
  Dataset dataset;
  for (const Tokens& tokens : tiny_dataset(lengths).prompts) {
    const size_t kind = dataset.examples.size() % 3;
    Example& example = dataset.examples.emplace_back(Example{tokens});
    for (size_t t = 0; t < tokens.size(); ++t) {
      example.is_label.push_back(kind == 0 || (kind == 1 ? t >= tokens.size() / 2 : t % 5 < 3));
    }
  }
  return dataset;
}

Scores tiny_reward(const Rollout& rollout, int64_t /*step*/) {
  Reward reward{"checksum", {}};
  for (const Group& group : rollout.groups) {
    for (const Completion& completion : group.completions) {
      const int64_t sum = std::reduce(completion.tokens.begin(), completion.tokens.end());
      reward.values.emplace_back(static_cast<double>(sum % 97) / 97);
    }
  }
  return {{reward}};
}

Rig::Rig(const Path& folder, Options given, std::shared_ptr<Device> chosen)
    : options(std::move(given)),
      device(chosen ? std::move(chosen) : make_device("cpu", 1, arithmetic_of(options.arithmetic))),
      model(read_model(folder, options)),
      store(device, model, folder, precision_of(options.dtype), true, 2) {}

SampledGroups Rig::sample_trajectories(const std::vector<Tokens>& prompts, int64_t batch) const {
  rpc::Sample request{group_sampling(options, model.spec(), batch)};
  for (const Tokens& prompt : prompts)
    request.prompts.push_back({std::ssize(request.prompts), prompt});
  return executor.sample(request).get();
}

Rollout Rig::sample(const std::vector<Tokens>& prompts, int64_t batch) const {
  return to_rollout(sample_trajectories(prompts, batch));
}

std::vector<GroupScores> Rig::score_trajectories(std::vector<TrajectoryGroup> groups) const {
  return executor.score({token_filter(options, model.spec()), std::move(groups)});
}

std::vector<GroupScores> Rig::score(std::span<const Group> groups) const {
  return score_trajectories(to_trajectories(groups));
}

Learned Rig::learn(const std::vector<Group>& groups,
                   const std::vector<std::vector<double>>& advantages) const {
  return learn_trajectories({to_trajectories(groups), advantages});
}

Learned Rig::learn_trajectories(TrainingBatch batch) const {
  const std::vector<GroupScores> own = score_trajectories(batch.groups);
  for (size_t g = 0; g < own.size(); ++g) {
    for (size_t c = 0; c < own[g].size(); ++c) {
      std::vector<float>& old = batch.groups[g].trajectories[c].logprobs;
      if (!old.empty()) continue;
      for (const TokenScore& token : own[g][c]) old.push_back(token.logprob);
    }
  }
  Gradients gradients(*device, model.parameters(), model.tied_embedding());
  const auto loss = make_loss(options, model.spec(), batch);
  const auto plans =
      plan_update(batch.groups, *loss, model.spec(), limits, options.pack_tokens.value_or(1));
  const auto snapshot = store.snapshot();
  Learned learned{measure_update(*loss, snapshot->version,
                                 forward_backward({*device, model, *snapshot, limits}, *loss,
                                                  batch.groups, plans, gradients))};
  for (const Tensor& total : gradients.totals()) {
    learned.gradients.push_back(total ? device->to_host(total) : std::vector<float>());
  }
  return learned;
}

Trace Rig::train(const Dataset& dataset) {
  Steps steps(*this, tiny_reward, dataset);
  Trace trace;
  while (std::ssize(trace.digests) < options.max_steps) {
    const StepResult result = steps.step();
    trace.digests.push_back(result.weights_digest);
    trace.metrics.push_back(json_line(result.backward.metrics.values()));
    if (!dataset.prompts.empty()) trace.rollouts.push_back(steps.rollout());
    trace.work.add(result.backward.work);
  }
  return trace;
}

ParameterId Rig::id_of(const std::string& name) const {
  const Parameters& all = model.parameters();
  const auto found = std::ranges::find(all, name, &Parameter::name);
  ZD_CHECK(found != all.end());
  return static_cast<ParameterId>(found - all.begin());
}

void Rig::edit(const std::function<void(WeightEditor&)>& callback) {
  executor.apply_weight_update(store.version() + 1, [&](const MasterWeights& master) {
    CopyOnWriteEditor editor(store, master);
    callback(editor);
    return editor.prepare();
  });
}

}  // namespace zerodrift::test
