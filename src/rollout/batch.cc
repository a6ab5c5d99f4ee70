#include "rollout/batch.h"

#include <limits>

namespace zerodrift {

void to_json(Json& json, const Completion& completion) {
  json = {{"ids", completion.tokens},
          {"logprobs", completion.logprobs},
          {"finished", completion.finished}};
}

void from_json(const Json& json, Completion& completion) {
  completion = {json.at("ids").get<Tokens>(), json.value("logprobs", std::vector<float>()),
                json.value("finished", true)};
}

void to_json(Json& json, const Group& group) {
  json = {{"row", group.row}, {"prompt_ids", group.prompt}, {"completions", group.completions}};
}

void from_json(const Json& json, Group& group) {
  group = {json.value("row", int64_t{0}), json.at("prompt_ids").get<Tokens>(),
           json.at("completions").get<std::vector<Completion>>()};
}

void to_json(Json& json, const Rollout& rollout) {
  json = {{"policy_version", rollout.policy_version},
          {"weights_digest", rollout.weights_digest},
          {"groups", rollout.groups}};
}

void from_json(const Json& json, Rollout& rollout) {
  rollout = {json.at("policy_version"), json.at("weights_digest"),
             json.at("groups").get<std::vector<Group>>()};
}

void to_json(Json& json, const Batch& batch) {
  json = {{"index", batch.index}, {"rollout", batch.rollout}, {"recorded", batch.recorded}};
  if (batch.drift) json["drift"] = {{"max", batch.drift->max}, {"mean", batch.drift->mean}};
  if (!batch.scores) return;
  Json& scores =
      json["scores"] = {{"notes", batch.scores->notes}, {"metrics", batch.scores->metrics}};
  for (const Reward& reward : batch.scores->rewards) {
    Json values = Json::array();
    for (const auto& value : reward.values) values.push_back(json_or_null(value));
    scores["rewards"].push_back({{"name", reward.name}, {"values", values}});
  }
}

void from_json(const Json& json, Batch& batch) {
  batch = {
      .index = json.at("index"), .rollout = json.at("rollout"), .recorded = json.at("recorded")};
  if (json.contains("drift")) batch.drift = {json["drift"].at("max"), json["drift"].at("mean")};
  if (!json.contains("scores")) return;
  const Json& stored = json["scores"];
  Scores& scores = batch.scores.emplace();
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
