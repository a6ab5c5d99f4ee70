#include "sources/rollouts/prompt_data.h"

#include <algorithm>

#include "base/float_mode.h"
#include "sources/rollouts/rollout_source.h"

namespace zerodrift {
namespace {

std::vector<int64_t> usable_rows(std::span<const Tokens> prompts, const Options& options,
                                 const ModelSpec& spec) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(prompts); ++row) {
    check_prompt(prompts[row], spec, fmt::format("the prompt of row {}", row));
    const int64_t length = std::ssize(prompts[row]);
    if (length <= options.max_prompt_length.value_or(length)) rows.push_back(row);
  }
  return rows;
}

}  // namespace

void check_rollout_options(const Options& options, const Model& model) {
  if (options.num_generations < 2) {
    fail("num_generations is {}, but a group needs at least 2 completions to compare",
         options.num_generations);
  }
  if (options.temperature == 0)
    fail("temperature is 0, so a group's completions would all be equal");
  if (options.sync_ref_model && model.adapters()) {
    fail("sync_ref_model needs full training: a mix of two adapters' factors is no mix of models");
  }
  token_filter(options, model.spec());
  static_cast<void>(RolloutSchedule(options));
}

PromptData::PromptData(std::span<const Tokens> prompts, const Options& options,
                       const ModelSpec& spec, std::shared_ptr<Environment> environment,
                       std::shared_ptr<Agent> agent)
    : prompts_(prompts),
      options_(options),
      rows_(usable_rows(prompts, options, spec)),
      order_(rows_, options),
      environment_(std::move(environment)),
      agent_(std::move(agent)) {
  StopStrings::of(options);
  if (order_.batches_per_epoch() > 0) return;
  const size_t skipped = prompts.size() - rows_.size();
  fail("a batch takes {} prompts (prompts_per_step x rollout_slices), but the dataset has {}{}",
       order_.batch_size(), rows_.size(),
       skipped > 0 ? fmt::format(" within max_prompt_length, and {} longer", skipped) : "");
}

int64_t PromptData::longest() const {
  int64_t longest = 0;
  for (const int64_t row : rows_) longest = std::max(longest, std::ssize(prompts_[row]));
  return longest;
}

int64_t PromptData::steps_per_epoch() const {
  return order_.batches_per_epoch() * RolloutSchedule(options_).interval;
}

std::vector<std::string> PromptData::check(const Callbacks& callbacks, int64_t total_steps) const {
  if (!callbacks.reward) fail("training needs a reward callback");
  const bool user_loss = callbacks.hooks.loss_func.call != nullptr;
  if (user_loss && (options_.top_entropy_quantile < 1 || options_.use_adaptive_entropy)) {
    fail(
        "top_entropy_quantile and use_adaptive_entropy belong to the built-in losses, and cannot "
        "go with loss_func");
  }
  std::vector<std::string> texts = loss_notices(options_, total_steps, user_loss,
                                                callbacks.hooks.advantage_func.call != nullptr);
  if (rows_.size() < prompts_.size()) {
    texts.push_back(
        fmt::format("{} of {} prompts are longer than max_prompt_length, and are skipped.",
                    prompts_.size() - rows_.size(), prompts_.size()));
  }
  return texts;
}

std::vector<int64_t> PromptData::ask_rows(const Hooks& hooks, const PromptRequest& request) const {
  const auto& [name, call] = hooks.select_prompts;
  const int64_t count = order_.batch_size();
  std::vector<int64_t> rows = call_for(call, RolloutSchedule(options_).first_step_of(request.batch),
                                       count, request.history);
  if (std::ssize(rows) != count) {
    fail<RunError>("the select_prompts {} returned {} rows, but was asked for {}", name,
                   rows.size(), count);
  }
  for (const int64_t row : rows) {
    if (row < 0 || row >= std::ssize(prompts_)) {
      fail<RunError>("the select_prompts {} returned the row {}, but the rows run from 0 to {}",
                     name, row, prompts_.size() - 1);
    }
    if (!std::ranges::binary_search(rows_, row)) {
      fail<RunError>(
          "the select_prompts {} returned the row {}, which is longer than max_prompt_length", name,
          row);
    }
  }
  return rows;
}

RolloutTask PromptData::task(const Callbacks& callbacks) {
  const auto prompts = [this, hooks = callbacks.hooks](const PromptRequest& request) {
    std::vector<TrajectoryGroup> groups;
    for (const int64_t row : hooks.select_prompts.call
                                 ? ask_rows(hooks, request)
                                 : order_.batch(request.batch, request.attempt)) {
      groups.push_back({row, prompts_[row], {}});
    }
    return groups;
  };
  const auto reward = [call = callbacks.reward](const SampledGroups& sampled, int64_t step) {
    return call(to_rollout(sampled), step);
  };
  RolloutTask task{prompts, reward, callbacks.hooks};
  if (environment_) task.environment = [this](int64_t) { return environment_; };
  if (agent_) task.agent = [this](int64_t) { return agent_; };
  return task;
}

std::unique_ptr<BatchSource> PromptData::make_source(Executor& executor, const Callbacks& callbacks,
                                                     int64_t total_steps, const StopFlag& stop) {
  return std::make_unique<RolloutSource>(executor, options_, task(callbacks), total_steps, stop);
}

}  // namespace zerodrift
