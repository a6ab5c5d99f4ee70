#include "sources/rollouts/batch.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace zerodrift {

GradedBatch::GradedBatch(std::shared_ptr<Batch> rewarded, const Options& options)
    : batch(std::move(rewarded)),
      rewards(total_rewards(batch->rewards.value(), options)),
      decoupled(options.multi_objective_aggregation == "normalize_then_sum"),
      advantages(decoupled ? decoupled_advantages(batch->rollout.groups,
                                                  {batch->rewards.value().rewards}, options)
                           : zerodrift::advantages(batch->rollout.groups, rewards, options)) {
  if (batch->advantages.empty()) return;
  const bool by_token =
      std::ranges::any_of(batch->advantages, [](const auto& one) { return one.size() > 1; });
  auto given = batch->advantages.begin();
  for (size_t g = 0; g < advantages.size(); ++g) {
    if (by_token) token_advantages.emplace_back();
    for (size_t c = 0; c < advantages[g].size(); ++c, ++given) {
      advantages[g][c] =
          std::accumulate(given->begin(), given->end(), 0.0) / static_cast<double>(given->size());
      if (!by_token) continue;
      token_advantages[g].push_back(*given);
      token_advantages[g][c].resize(batch->rollout.groups[g].trajectories[c].size(),
                                    given->front());
    }
  }
}

std::vector<ScoredGroup> scored_groups(const Batch& batch, int64_t step, const Options& options) {
  const std::vector<MaybeReward> totals = total_rewards(batch.rewards.value(), options);
  std::vector<ScoredGroup> scored;
  auto first = totals.begin();
  for (const TrajectoryGroup& group : batch.rollout.groups) {
    scored.push_back({step, group.row, {first, first + std::ssize(group.trajectories)}});
    first += std::ssize(group.trajectories);
  }
  return scored;
}

void to_json(Json& json, const ScoredGroup& group) {
  json = {{"step", group.step}, {"row", group.row}, {"rewards", Json::array()}};
  for (const MaybeReward& reward : group.rewards) json["rewards"].push_back(json_or_null(reward));
}

void from_json(const Json& json, ScoredGroup& group) {
  group = {json.at("step"), json.at("row")};
  for (const Json& reward : json.at("rewards")) group.rewards.push_back(number_or_none(reward));
}

void to_json(Json& json, const Batch& batch) {
  json = {{"index", batch.index},
          {"rollout", batch.rollout},
          {"recorded", batch.recorded},
          {"checked_groups", batch.checked_groups}};
  if (batch.drift) json["drift"] = {{"max", batch.drift->max}, {"mean", batch.drift->mean}};
  if (const auto& refill = batch.refill) {
    json["refill"] = {
        {"tries", refill->tries}, {"places", refill->places}, {"discarded", refill->discarded}};
  }
  if (!batch.rewards) return;
  if (!batch.advantages.empty()) json["advantages"] = batch.advantages;
  Json& scores =
      json["scores"] = {{"notes", batch.rewards->notes}, {"metrics", batch.rewards->metrics}};
  for (const Reward& reward : batch.rewards->rewards) {
    Json values = Json::array();
    for (const auto& value : reward.values) values.push_back(json_or_null(value));
    scores["rewards"].push_back({{"name", reward.name}, {"values", values}});
  }
}

void from_json(const Json& json, Batch& batch) {
  batch = {.index = json.at("index"),
           .rollout = json.at("rollout"),
           .checked_groups = json.value("checked_groups", std::set<int64_t>()),
           .recorded = json.at("recorded")};
  if (json.contains("drift")) batch.drift = {json["drift"].at("max"), json["drift"].at("mean")};
  if (json.contains("refill")) {
    const Json& refill = json["refill"];
    batch.refill = {refill.at("tries"), refill.at("places").get<std::vector<int64_t>>(),
                    refill.at("discarded").get<std::vector<ScoredGroup>>()};
  }
  if (!json.contains("scores")) return;
  batch.advantages = json.value("advantages", PerToken());
  const Json& stored = json["scores"];
  Scores& scores = batch.rewards.emplace();
  stored.at("notes").get_to(scores.notes);
  for (const auto& [name, value] : stored.at("metrics").items()) {
    scores.metrics[name] = number_or_none(value).value_or(std::numeric_limits<double>::quiet_NaN());
  }
  for (const Json& reward : stored.at("rewards")) {
    scores.rewards.push_back({reward.at("name"), {}});
    for (const Json& value : reward.at("values")) {
      scores.rewards.back().values.push_back(number_or_none(value));
    }
  }
}

}  // namespace zerodrift
