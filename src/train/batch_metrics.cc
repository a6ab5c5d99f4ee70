#include "train/batch_metrics.h"

namespace zerodrift {
namespace {

void measure_length(const std::string& what, const Completion* completion, Metrics& metrics) {
  for (const auto& [name, fold] :
       {std::pair("mean", Fold::kMean), {"min", Fold::kMin}, {"max", Fold::kMax}}) {
    Statistic& statistic = metrics.declare(fmt::format("completions/{}_{}", name, what), fold);
    if (completion != nullptr) statistic.add(static_cast<double>(completion->tokens.size()));
  }
}

}  // namespace

int64_t count_tokens(std::span<const Group> groups) {
  int64_t tokens = 0;
  for (const Group& group : groups) {
    for (const Completion& one : group.completions) {
      tokens += std::ssize(group.prompt) + std::ssize(one.tokens);
    }
  }
  return tokens;
}

void measure_batch(const GradedBatch& graded, Range groups, Metrics& metrics) {
  const Batch& batch = *graded.batch;
  const int64_t size = std::ssize(batch.rollout.groups.front().completions);
  const auto of = [&](const std::vector<MaybeReward>& values, Range range) {
    return Spread(std::span(values).subspan(range.begin * size, range.size() * size));
  };
  for (int64_t g = groups.begin; g < groups.end; ++g) {
    metrics.declare("frac_reward_zero_std", Fold::kMean)
        .add(of(graded.rewards, {g, g + 1}).deviation > 0 ? 0 : 1);
    for (const Completion& completion : batch.rollout.groups[g].completions) {
      measure_length("length", &completion, metrics);
      measure_length("terminated_length", completion.finished ? &completion : nullptr, metrics);
      metrics.declare("completions/clipped_ratio", Fold::kMean).add(completion.finished ? 0 : 1);
    }
  }
  metrics.set("reward", of(graded.rewards, groups).mean);
  metrics.set("reward_std", of(graded.rewards, groups).deviation);
  for (const Reward& reward : batch.scores.value().rewards) {
    metrics.set("rewards/" + reward.name + "/mean", of(reward.values, groups).mean);
    metrics.set("rewards/" + reward.name + "/std", of(reward.values, groups).deviation);
  }
  metrics.set("sampling/sampling_logp_difference/max", batch.drift.value().max);
  metrics.set("sampling/sampling_logp_difference/mean", batch.drift.value().mean);
}

}  // namespace zerodrift
