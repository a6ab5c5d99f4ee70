#include "sequence/serialise.h"

#include "base/check.h"

namespace zerodrift {
namespace {

constexpr const char* kMask = "completion_mask";
constexpr const char* kFullLogprobs = "full_logprobs";
constexpr const char* kOwnPrompt = "own_prompt_ids";
constexpr const char* kTranscript = "transcript";
constexpr const char* kRequests = "agent/requests";
constexpr const char* kLater = "agent/later_trajectories";

const char* ids_key(Spelling spelling) {
  return spelling == Spelling::kLog ? "completion_ids" : "ids";
}

// `values` with `blank` in the place of each fed token's.
Json blanked(Json values, const Trajectory& trajectory, const Json& blank) {
  if (values.empty()) return values;
  for (const Range& span : trajectory.fed) {
    for (int64_t t = span.begin; t < span.end; ++t) values[t] = blank;
  }
  return values;
}

// A list with a number or a null for each token, or none if the key is absent.
std::vector<float> per_token(const Json& json, const char* key, const Trajectory& trajectory) {
  std::vector<float> values;
  if (!json.contains(key)) return values;
  for (const Json& value : json[key]) values.push_back(value.is_null() ? 0 : value.get<float>());
  if (!values.empty() && values.size() != trajectory.tokens.size()) {
    fail("a completion has {} tokens, but {} entries in {}", trajectory.size(), values.size(), key);
  }
  return values;
}

}  // namespace

Json write_trajectory(const Trajectory& trajectory, Spelling spelling) {
  Json json = {{ids_key(spelling), trajectory.tokens},
               {"logprobs", blanked(trajectory.logprobs, trajectory, nullptr)}};
  if (!trajectory.fed.empty()) json[kMask] = blanked(Tokens(trajectory.size(), 1), trajectory, 0);
  for (const auto& [begin, end, seed] : trajectory.requests) {
    json[kRequests].push_back({{"begin", begin}, {"end", end}, {"seed", seed}});
  }
  for (const Trajectory& one : trajectory.later) {
    json[kLater].push_back(write_trajectory(one, spelling));
    if (spelling == Spelling::kLog) json[kLater].back()["prompt_ids"] = one.own_prompt;
  }
  if (spelling == Spelling::kLog) {
    json["finish_reason"] = trajectory.finished ? "stop" : "length";
    return json;
  }
  json["finished"] = trajectory.finished;
  if (!trajectory.full_logprobs.empty()) {
    json[kFullLogprobs] = blanked(trajectory.full_logprobs, trajectory, nullptr);
  }
  if (!trajectory.own_prompt.empty()) json[kOwnPrompt] = trajectory.own_prompt;
  if (!trajectory.transcript.empty()) json[kTranscript] = trajectory.transcript;
  return json;
}

Trajectory read_trajectory(const Json& json, Spelling spelling) {
  Trajectory trajectory{json.at(ids_key(spelling)).get<Tokens>()};
  trajectory.logprobs = per_token(json, "logprobs", trajectory);
  trajectory.full_logprobs = per_token(json, kFullLogprobs, trajectory);
  trajectory.finished = spelling == Spelling::kLog ? json.at("finish_reason") == "stop"
                                                   : json.value("finished", true);
  std::vector<bool> is_fed;
  for (const float sampled : per_token(json, kMask, trajectory)) is_fed.push_back(sampled == 0);
  trajectory.set_fed(is_fed);
  for (const Json& request : json.value(kRequests, Json::array())) {
    const auto& [begin, end, seed] = trajectory.requests.emplace_back(
        RecordedRequest{request.at("begin"), request.at("end"), request.at("seed")});
    if (begin < 0 || end <= begin || end > trajectory.size()) {
      fail("a completion has {} tokens, but {} names {} to {}", trajectory.size(), kRequests, begin,
           end);
    }
  }
  for (const Json& one : json.value(kLater, Json::array())) {
    trajectory.later.push_back(read_trajectory(one, spelling));
    if (spelling == Spelling::kLog) one.at("prompt_ids").get_to(trajectory.later.back().own_prompt);
  }
  if (spelling == Spelling::kRecord) {
    trajectory.own_prompt = json.value(kOwnPrompt, Tokens());
    trajectory.transcript = json.value(kTranscript, "");
  }
  return trajectory;
}

void to_json(Json& json, const TrajectoryGroup& group) {
  json = {{"row", group.row}, {"prompt_ids", group.prompt}, {"completions", Json::array()}};
  for (const Trajectory& one : group.trajectories) {
    json["completions"].push_back(write_trajectory(one, Spelling::kRecord));
  }
}

void from_json(const Json& json, TrajectoryGroup& group) {
  group = {json.value("row", int64_t{0}), json.at("prompt_ids").get<Tokens>()};
  for (const Json& one : json.at("completions")) {
    group.trajectories.push_back(read_trajectory(one, Spelling::kRecord));
  }
}

void to_json(Json& json, const SampledGroups& sampled) {
  json = {{"policy_version", sampled.policy_version},
          {"weights_digest", sampled.weights_digest},
          {"groups", sampled.groups}};
}

void from_json(const Json& json, SampledGroups& sampled) {
  sampled = {json.at("policy_version"), json.at("weights_digest"),
             json.at("groups").get<std::vector<TrajectoryGroup>>()};
}

}  // namespace zerodrift
