#include "sources/rollouts/user_hooks.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/float_mode.h"

namespace zerodrift {
namespace {

struct Expected {
  const char* what;
  bool one_will_do;  // for a whole completion, in place of one for each token
  double largest;
};

// A larger advantage may overflow the gradient in a later slice of its batch. By then the batch has
// been used, so a resume could not ask for its advantages again.
constexpr Expected kAdvantages{"advantages", true, 1e15};
// Gradients go on in FP32.
constexpr Expected kGradients{"gradients", false, std::numeric_limits<float>::max()};

void check_returned(const PerToken& values, std::span<const TrajectoryGroup> groups,
                    const std::string& who, const Expected& expected) {
  const auto [what, one_will_do, largest] = expected;
  std::vector<int64_t> lengths;
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) lengths.push_back(one.size());
  }
  if (values.size() != lengths.size()) {
    fail<RunError>("{} returned {} for {} completions, but there are {}", who, what, values.size(),
                   lengths.size());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::ssize(values[i]) != lengths[i] && !(one_will_do && values[i].size() == 1)) {
      fail<RunError>("{} returned {} {} for completion {}, which has {} tokens", who,
                     values[i].size(), what, i, lengths[i]);
    }
    for (const double value : values[i]) {
      if (std::abs(value) <= largest) continue;
      fail<RunError>(
          "{} returned {} among the {} of completion {}, which must be from -{:g} to {:g}", who,
          value, what, i, largest, largest);
    }
  }
}

}  // namespace

std::map<std::string, std::string> hook_names(const Hooks& hooks) {
  std::map<std::string, std::string> names;
  if (hooks.select_prompts.call) names["select_prompts"] = hooks.select_prompts.name;
  if (hooks.advantage_func.call) names["advantage_func"] = hooks.advantage_func.name;
  if (hooks.loss_func.call) names["loss_func"] = hooks.loss_func.name;
  return names;
}

PerToken ask_advantages(const Hooks& hooks, const Batch& batch, int64_t step,
                        const Options& options) {
  PerToken advantages = call_for(hooks.advantage_func.call, to_rollout(batch.rollout),
                                 scored_groups(batch, step, options));
  check_returned(advantages, batch.rollout.groups,
                 "the advantage_func " + hooks.advantage_func.name, kAdvantages);
  // An agent's episode may have no tokens.
  for (std::vector<double>& own : advantages) own.resize(std::max<size_t>(own.size(), 1));
  return advantages;
}

UserLoss ask_loss(const Hooks& hooks, const TrainingBatch& batch, const ByToken<float>& logprobs,
                  int64_t step, const Options& options) {
  LossInput input{step};
  const auto add = [](PerToken& to, const auto& values) {
    to.emplace_back(values.begin(), values.end());
  };
  for (size_t g = 0; g < batch.groups.size(); ++g) {
    for (size_t c = 0; c < batch.groups[g].trajectories.size(); ++c) {
      const Trajectory& one = batch.groups[g].trajectories[c];
      add(input.logprobs, logprobs[g][c]);
      add(input.old_logprobs, one.logprobs);
      if (!batch.reference_logprobs.empty())
        add(input.ref_logprobs, batch.reference_logprobs[g][c]);
      input.advantages.push_back(batch.token_advantages.empty()
                                     ? std::vector(one.size(), batch.advantages[g][c])
                                     : batch.token_advantages[g][c]);
      std::vector<double>& mask = input.mask.emplace_back(one.size());
      for (const int64_t t : one.targets()) mask[t] = is_masked(one, options) ? 0 : 1;
    }
  }

  const LossOutput output = call_for(hooks.loss_func.call, input);
  const std::string who = "the loss_func " + hooks.loss_func.name;
  if (!std::isfinite(output.loss)) fail<RunError>("{} returned a loss of {}", who, output.loss);
  check_returned(output.gradients, batch.groups, who, kGradients);
  UserLoss loss{output.loss};
  auto given = output.gradients.begin();
  for (const TrajectoryGroup& group : batch.groups) {
    for (std::vector<float>& own : loss.gradients.emplace_back(group.trajectories.size())) {
      own.assign(given->begin(), given->end());
      ++given;
    }
  }
  return loss;
}

}  // namespace zerodrift
