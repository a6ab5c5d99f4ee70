#include "api/inspect.h"
#include "api/policy_state.h"
#include "base/float_mode.h"
#include "train/stepper.h"

namespace zerodrift {
namespace {

// The stored tensors whose parameters value() has.
std::map<std::string, HostTensor> download(Device& device, const Master& master,
                                           const std::function<Tensor(ParameterId)>& value) {
  std::map<std::string, HostTensor> tensors;
  for (const StoredTensor& stored : master.editable()) {
    if (!value(stored.parts.front())) continue;
    const auto part = [&](ParameterId id, std::span<float> out) {
      device.download(value(id), out);
    };
    tensors[stored.name] = {stored.shape, stored.join(part)};
  }
  return tensors;
}

std::vector<Example> read_examples(const Json& given, std::span<const Group> groups,
                                   const Options& options) {
  std::vector<MaybeReward> rewards;
  for (const Json& group : given) {
    for (const Json& one : group["completions"])
      rewards.push_back(number_or_none(one.value("reward", Json())));
  }
  const auto computed = advantages(groups, rewards, options);
  std::vector<Example> examples;
  for (size_t g = 0; g < groups.size(); ++g) {
    Example& example = examples.emplace_back(Example{&groups[g]});
    for (size_t c = 0; c < groups[g].completions.size(); ++c) {
      const Json& one = given[g]["completions"][c];
      example.advantages.push_back(one.value("advantage", computed[g][c]));
      if (options.beta != 0) example.reference.push_back(one.at("reference_logprobs"));
    }
  }
  return examples;
}

std::vector<float> logprobs_of(const std::vector<TokenScore>& scores) {
  std::vector<float> logprobs;
  for (const TokenScore& score : scores) logprobs.push_back(score.logprob);
  return logprobs;
}

}  // namespace

ProbedUpdate probe_update(const Path& model_folder, const Options& options, const Json& given) {
  const StandardFloatMode mode;
  auto groups = given.get<std::vector<Group>>();
  Engine engine(model_folder, options);
  const Model& model = engine.model;
  check_objective(options, model.spec());
  const Filter filter = token_filter(options, model.spec());
  const MemoryPlan plan =
      engine.planner.training(options, checked_workload(groups, model.spec(), filter));
  plan.enforce(*engine.device);
  engine.load(options, true);
  PolicyStore& policy = *engine.store;
  Device& device = policy.device();

  auto snapshot = policy.snapshot();
  const Runtime runtime{device, model, *snapshot, plan.limits};
  const std::vector<GroupScores> own = score(runtime, filter, groups);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < own[g].size(); ++c) {
      std::vector<float>& old = groups[g].completions[c].logprobs;
      if (old.empty()) old = logprobs_of(own[g][c]);
      if (old.size() != own[g][c].size())
        fail("a completion of group {} has the wrong number of logprobs", g);
    }
  }
  const std::vector<Example> examples = read_examples(given, groups, options);
  Gradients gradients(device, model.parameters(), model.tied_embedding());
  Lesson lesson = learn(runtime, options, examples, gradients);
  snapshot = nullptr;

  ProbedUpdate probed;
  const AdamW optimizer(device, model.parameters(), options);
  policy.apply_weight_update(1, [&](const Master& master) {
    probed.gradients =
        download(device, master, [&](ParameterId id) { return gradients.totals()[id]; });
    const AdamW::Proposal proposal = optimizer.propose(master, gradients, options.learning_rate, 1);
    lesson.metrics.set("grad_norm", proposal.gradient_norm);
    lesson.metrics.set("update_l2", proposal.update_norm);
    return proposal.update;
  });
  probed.updated = policy.with_master([&](const Master& master) {
    return download(device, master, [&](ParameterId id) { return master.value(id); });
  });
  probed.numbers["metrics"] = lesson.metrics.values();
  for (size_t g = 0; g < groups.size(); ++g) {
    probed.numbers["advantages"].push_back(examples[g].advantages);
    for (const auto& scores : lesson.scores[g])
      probed.numbers["logprobs"][g].push_back(logprobs_of(scores));
  }
  return probed;
}

}  // namespace zerodrift
