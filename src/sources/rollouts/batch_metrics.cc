#include "sources/rollouts/batch_metrics.h"

namespace zerodrift {
namespace {

void measure_length(const std::string& what, const Trajectory* completion, Metrics& metrics) {
  for (const auto& [name, fold] :
       {std::pair("mean", Fold::kMean), {"min", Fold::kMin}, {"max", Fold::kMax}}) {
    Statistic& statistic = metrics.declare(fmt::format("completions/{}_{}", name, what), fold);
    if (completion != nullptr)
      statistic.add(static_cast<double>(completion->episode_target_count()));
  }
}

void measure_agent(const Trajectory& episode, Metrics& metrics) {
  size_t requests = episode.requests.size();
  for (const Trajectory& later : episode.later) requests += later.requests.size();
  metrics.declare("agent/requests", Fold::kMean).add(static_cast<double>(requests));
  metrics.declare("agent/trajectories", Fold::kMean)
      .add(requests == 0 ? 0 : static_cast<double>(1 + episode.later.size()));
}

}  // namespace

void measure_batch(const GradedBatch& graded, Range groups, Metrics& metrics) {
  const Batch& batch = *graded.batch;
  const int64_t size = std::ssize(batch.rollout.groups.front().trajectories);
  const auto of = [&](const std::vector<MaybeReward>& values, Range range) {
    return Spread(std::span(values).subspan(range.begin * size, range.size() * size));
  };
  for (int64_t g = groups.begin; g < groups.end; ++g) {
    metrics.declare("frac_reward_zero_std", Fold::kMean)
        .add(of(graded.rewards, {g, g + 1}).deviation > 0 ? 0 : 1);
    const int64_t checked =
        batch.checked_groups.contains(g) ? count_sampled_tokens({&batch.rollout.groups[g], 1}) : 0;
    metrics.declare("parity/tokens_checked", Fold::kSum).add(static_cast<double>(checked));
    for (const Trajectory& completion : batch.rollout.groups[g].trajectories) {
      measure_length("length", &completion, metrics);
      measure_length("terminated_length", completion.finished ? &completion : nullptr, metrics);
      metrics.declare("completions/clipped_ratio", Fold::kMean).add(completion.finished ? 0 : 1);
      if (completion.tokens.empty() || !completion.requests.empty())
        measure_agent(completion, metrics);
    }
  }
  if (batch.refill) {
    metrics.set("dynamic_sampling/tries", static_cast<double>(batch.refill->tries));
    metrics.set("dynamic_sampling/discarded", static_cast<double>(batch.refill->discarded.size()));
  }
  metrics.set("reward", of(graded.rewards, groups).mean);
  metrics.set("reward_std", of(graded.rewards, groups).deviation);
  for (const Reward& reward : batch.rewards.value().rewards) {
    metrics.set("rewards/" + reward.name + "/mean", of(reward.values, groups).mean);
    metrics.set("rewards/" + reward.name + "/std", of(reward.values, groups).deviation);
  }
  metrics.set("sampling/sampling_logp_difference/max", batch.drift.value().max);
  metrics.set("sampling/sampling_logp_difference/mean", batch.drift.value().mean);
}

}  // namespace zerodrift
