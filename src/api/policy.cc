#include "zerodrift/policy.h"

#include <algorithm>
#include <utility>

#include "api/policy_state.h"
#include "base/float_mode.h"
#include "base/machine.h"
#include "io/options_json.h"
#include "learn/learner.h"
#include "model/adapter_config.h"
#include "policy/editor.h"
#include "sample/sampler.h"

namespace zerodrift {
namespace {

// Training's batches count from 0, so these streams are no run's.
constexpr int64_t kFreeStandingBatch = -1;

std::shared_ptr<Device> device_for(const Options& options) {
  check_options(options);
  return make_device(options.device, static_cast<int>(options.threads.value_or(usable_cpus())));
}

Runtime planned_runtime(const Engine& engine, const Snapshot& snapshot, Task task,
                        const Options& options, const Workload& work) {
  const MemoryPlan plan =
      engine.planner.inference(task, options, work, engine.device->memory_use().live);
  plan.check();
  return {*engine.device, engine.model, snapshot, plan.limits};
}

}  // namespace

Engine::Engine(Path model_folder, const Options& options)
    : folder(std::move(model_folder)),
      device(device_for(options)),
      model(read_model(folder, options)),
      planner(model, *device, options, weights_folder()) {}

void Engine::load(const Options& options, bool training) {
  store.emplace(device, model, weights_folder(), precision_of(options.dtype), training);
}

Policy::Policy(std::shared_ptr<State> state) : state_(std::move(state)) {}

Policy::Policy(const std::filesystem::path& folder, const Options& options) {
  const StandardFloatMode mode;
  state_ = std::make_shared<State>(folder, options);
  state_->planner.loading().enforce(*state_->device);
  state_->load(options, false);
}

int64_t Policy::version() const { return state_->store->version(); }

std::string Policy::weights_digest() const { return state_->store->digest().hex(); }

Rollout Policy::generate(std::span<const Tokens> prompts, const Options& options,
                         int64_t first_row) const {
  const StandardFloatMode mode;
  check_options(options);
  Workload work{.completion_length = options.max_completion_length,
                .generations = options.num_generations,
                .sampled_groups = std::max<int64_t>(1, std::ssize(prompts))};
  std::vector<Group> groups;
  for (const Tokens& prompt : prompts) {
    const int64_t row = first_row + std::ssize(groups);
    check_prompt(prompt, state_->model.spec(), fmt::format("prompt {}", row));
    work.prompt_length = std::max(work.prompt_length, std::ssize(prompt));
    groups.push_back({row, prompt, {}});
  }
  const auto snapshot = state_->store->snapshot();
  return sample(planned_runtime(*state_, *snapshot, Task::kGenerate, options, work), options,
                std::move(groups), {kFreeStandingBatch, first_row});
}

std::vector<Group> Policy::score(std::vector<Group> groups, const Options& options) const {
  const StandardFloatMode mode;
  check_options(options);
  const Filter filter = token_filter(options, state_->model.spec());
  const Workload work = checked_workload(groups, state_->model.spec(), filter);
  const auto snapshot = state_->store->snapshot();
  const std::vector<GroupScores> scores = zerodrift::score(
      planned_runtime(*state_, *snapshot, Task::kScore, options, work), filter, groups);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < scores[g].size(); ++c) {
      std::vector<float>& logprobs = groups[g].completions[c].logprobs;
      logprobs.clear();
      for (const TokenScore& token : scores[g][c]) logprobs.push_back(token.logprob);
    }
  }
  return groups;
}

void Policy::apply_weight_update(int64_t version,
                                 const std::function<void(WeightEditor&)>& callback) {
  const StandardFloatMode mode;
  PolicyStore& store = *state_->store;
  store.apply_weight_update(version, [&](const Master& master) {
    CopyOnWriteEditor editor(store, master);
    callback(editor);
    return editor.prepare();
  });
}

void Policy::save(const std::filesystem::path& folder, const std::string& dtype, bool merge) const {
  state_->store->save(folder, precision_of(dtype) == Precision::kBfloat16, merge);
}

}  // namespace zerodrift
