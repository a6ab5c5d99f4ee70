// The extension `engine_probe`, for tests alone: one update on given completions, laid open for
// comparison with other implementations. tests/python/tiny_models/updates.py describes its use.
#include <nanobind/stl/filesystem.h>

#include "api/engine.h"
#include "base/float_mode.h"
#include "bindings/convert.h"
#include "io/options_json.h"
#include "learn/losses/policy_gradient.h"
#include "sources/rollouts/batch.h"

namespace zerodrift::bindings {
namespace {

// Arrays by name, for the stored tensors whose parameters value() has.
nb::dict download(Device& device, const MasterWeights& master,
                  const std::function<Tensor(ParameterId)>& value) {
  nb::dict arrays;
  for (const StoredTensor& stored : master.editable()) {
    if (!value(stored.parts.front().id)) continue;
    const auto part = [&](ParameterId id, std::span<float> out) {
      device.download(value(id), out);
    };
    arrays[stored.name.c_str()] = to_array(stored.shape, stored.join(part));
  }
  return arrays;
}

TrainingBatch read_batch(const Json& given, const Options& options) {
  TrainingBatch batch{given.get<std::vector<TrajectoryGroup>>()};
  std::vector<MaybeReward> rewards;
  for (const Json& group : given) {
    for (const Json& one : group["completions"])
      rewards.push_back(number_or_none(one.value("reward", Json())));
  }
  batch.advantages = advantages(batch.groups, rewards, options);
  if (options.beta != 0) batch.reference_logprobs.resize(given.size());
  for (size_t g = 0; g < given.size(); ++g) {
    for (size_t c = 0; c < batch.advantages[g].size(); ++c) {
      const Json& one = given[g]["completions"][c];
      batch.advantages[g][c] = one.value("advantage", batch.advantages[g][c]);
      if (options.beta != 0) batch.reference_logprobs[g].push_back(one.at("reference_logprobs"));
    }
  }
  return batch;
}

std::vector<float> logprobs_of(const std::vector<TokenScore>& scores) {
  std::vector<float> logprobs;
  for (const TokenScore& score : scores) logprobs.push_back(score.logprob);
  return logprobs;
}

// Completions that come without old log-probs are given the model's own.
void fill_logprobs(Executor& executor, const Filter& filter, std::vector<TrajectoryGroup>& groups) {
  const std::vector<GroupScores> own = executor.score({filter, groups});
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < own[g].size(); ++c) {
      std::vector<float>& old = groups[g].trajectories[c].logprobs;
      if (old.empty()) old = logprobs_of(own[g][c]);
    }
  }
}

nb::object probe_update(const Path& folder, nb::handle mapping, nb::handle groups) {
  const StandardFloatMode mode;
  const Options options = options_from_json(to_json(mapping));
  TrainingBatch batch = read_batch(to_json(groups), options);
  Engine engine(folder, options);
  const Model& model = engine.model;
  Device& device = *engine.device;
  check_loss_options(options, model.spec());
  const auto loss = make_loss(options, model.spec(), batch);
  check_scorable(batch.groups, model.spec(), loss->filter());
  engine.plan_training(scoring_workload(batch.groups));
  engine.load();
  fill_logprobs(*engine.executor, loss->filter(), batch.groups);
  if (options.top_entropy_quantile < 1) {
    batch.entropy_cut = top_entropy_cut(options, batch.groups,
                                        engine.executor->score({loss->filter(), batch.groups}));
  }

  const WorkLimits& limits = engine.plan.limits;
  Gradients gradients(device, model.parameters(), model.tied_embedding());
  BackwardResult result = measure_update(
      *loss, 0,
      forward_backward({device, model, *engine.store->snapshot(), limits}, *loss, batch.groups,
                       plan_update(batch.groups, *loss, model.spec(), limits), gradients));

  nb::dict probed;
  const AdamW optimizer(device, model.parameters(), options);
  engine.executor->apply_weight_update(1, [&](const MasterWeights& master) {
    probed["gradients"] =
        download(device, master, [&](ParameterId id) { return gradients.totals()[id]; });
    const double norm =
        fold_norm(optimizer.gradient_squares(gradients), model.parameters(), "gradient");
    const AdamW::Trial trial =
        optimizer.try_step(master, gradients, norm, options.learning_rate, 1);
    result.metrics.set("grad_norm", norm);
    result.metrics.set("update_l2",
                       fold_norm(trial.change_squares, model.parameters(), "next value"));
    return trial.update;
  });
  probed["updated"] = engine.store->with_master([&](const MasterWeights& master) {
    return download(device, master, [&](ParameterId id) { return master.value(id); });
  });
  Json logprobs;
  for (size_t g = 0; g < batch.groups.size(); ++g) {
    for (const auto& scores : result.scores[g]) logprobs[g].push_back(logprobs_of(scores));
  }
  probed["logprobs"] = to_python(logprobs);
  probed["advantages"] = to_python(batch.advantages);
  probed["metrics"] = to_python(result.metrics.values());
  return probed;
}

}  // namespace

NB_MODULE(engine_probe, module) {
  nb::module_::import_("zerodrift._engine");  // for its exception types
  module.def("probe_update", &probe_update);
}

}  // namespace zerodrift::bindings
