#include "support/rig.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "model/adapter_config.h"
#include "policy/editor.h"
#include "sample/sampler.h"
#include "support/dice.h"
#include "support/models.h"
#include "support/steps.h"

namespace zerodrift::test {
namespace {

void add_work(const WorkCounts& more, WorkCounts& sum) {
  sum.micro_batches += more.micro_batches;
  sum.chunks += more.chunks;
  sum.head_chunks += more.head_chunks;
  sum.splits_in_prompts += more.splits_in_prompts;
  sum.splits_in_completions += more.splits_in_completions;
  sum.recomputed_layers += more.recomputed_layers;
}

}  // namespace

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

Dataset tiny_dataset(const std::vector<int64_t>& lengths) {
  Dice dice(7);
  Dataset dataset;
  for (const int64_t length : lengths) {
    dataset.prompts.push_back(dice.indices(length, kTinyVocabulary));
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
      device(std::move(chosen)),
      model(read_model(folder, options)),
      store(device, model, folder, precision_of(options.dtype), true) {}

Rollout Rig::sample(const std::vector<Tokens>& prompts, int64_t batch) const {
  std::vector<Group> groups;
  for (const Tokens& prompt : prompts) groups.push_back({std::ssize(groups), prompt, {}});
  return zerodrift::sample({*device, model, *store.snapshot(), limits}, options, groups, {batch});
}

std::vector<GroupScores> Rig::score(std::span<const Group> groups) const {
  return zerodrift::score({*device, model, *store.snapshot(), limits},
                          token_filter(options, model.spec()), groups);
}

Learned Rig::learn(std::vector<Group> groups,
                   const std::vector<std::vector<double>>& advantages) const {
  const std::vector<GroupScores> own = score(groups);
  std::vector<Example> examples;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < own[g].size(); ++c) {
      std::vector<float>& old = groups[g].completions[c].logprobs;
      if (!old.empty()) continue;
      for (const TokenScore& token : own[g][c]) old.push_back(token.logprob);
    }
    examples.push_back({&groups[g], advantages.at(g)});
  }
  Gradients gradients(*device, model.parameters(), model.tied_embedding());
  Learned learned{
      zerodrift::learn({*device, model, *store.snapshot(), limits}, options, examples, gradients)};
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
    trace.metrics.push_back(json_line(result.lesson.metrics.values()));
    trace.rollouts.push_back(result.graded.batch->rollout);
    add_work(result.lesson.work, trace.work);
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
  store.apply_weight_update(store.version() + 1, [&](const Master& master) {
    CopyOnWriteEditor editor(store, master);
    callback(editor);
    return editor.prepare();
  });
}

}  // namespace zerodrift::test
