// What the generator makes and the learner reads. The public Completion, Group and Rollout are
// views of these, made at the API's edge.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/integers.h"
#include "zerodrift/rollout.h"

namespace zerodrift {

// Where the reply to one of an agent's requests lies in a trajectory, and the seed of its draws.
struct RecordedRequest {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t seed = 0;

  bool operator==(const RecordedRequest&) const = default;
};

// The tokens that follow a prompt. Each came from the policy or, like a tool's result, was fed by
// the environment. All are attended to, but only the policy's are targets: they alone have
// log-probs, are trained on and are checked.
struct Trajectory {
  Tokens tokens;
  // The generator's, by token, and 0 for a fed one. Empty if the tokens were given, not sampled.
  std::vector<float> logprobs;
  bool finished = false;  // it ended on a stop token or string, rather than at the length limit
  // Like `logprobs`, but before top-k, top-p and min-p. Empty where they were not recorded.
  std::vector<float> full_logprobs;
  std::vector<Range> fed;  // in order, and apart from each other
  // What an episode's prompt has after its group's. It comes before `tokens`, and is not counted in
  // any index or length of theirs.
  Tokens own_prompt;
  std::string transcript;  // the environment's, which the engine only carries
  // These two are an agent's; see agent_calls.h. A later trajectory's own prompt is all of it.
  std::vector<RecordedRequest> requests;
  std::vector<Trajectory> later;

  int64_t size() const { return std::ssize(tokens); }
  // The indices of the policy's tokens.
  std::vector<int64_t> targets() const;
  int64_t target_count() const;
  // The same, with those of the later trajectories.
  int64_t episode_target_count() const;
  // By token, or empty if none was fed; and the reverse.
  std::vector<bool> fed_flags() const;
  void set_fed(const std::vector<bool>& flags);

  void append_sampled(int32_t token, float logprob, float full_logprob);
  void append_fed(std::span<const int32_t> more);

  bool operator==(const Trajectory&) const = default;
};

// A prompt, and the trajectories that continue it.
struct TrajectoryGroup {
  int64_t row = 0;  // in the dataset
  Tokens prompt;
  std::vector<Trajectory> trajectories;

  bool operator==(const TrajectoryGroup&) const = default;
};

// Groups that one whole version of the policy generated.
struct SampledGroups {
  int64_t policy_version = 0;
  std::string weights_digest;
  std::vector<TrajectoryGroup> groups;

  bool operator==(const SampledGroups&) const = default;
};

Tokens whole_prompt(const TrajectoryGroup& group, const Trajectory& trajectory);
// For a group whose trajectories each hold their whole prompt as their own: moves the beginning
// that all have in common into the group's prompt, so that it is computed once.
void share_common_prompt(TrajectoryGroup& group);

// Prompt and completion tokens, a prompt counting once per completion.
int64_t count_tokens(std::span<const TrajectoryGroup> groups);
// The tokens that the policy chose.
int64_t count_sampled_tokens(std::span<const TrajectoryGroup> groups);

std::vector<TrajectoryGroup> to_trajectories(std::span<const Group> groups);
SampledGroups to_trajectories(const Rollout& rollout);
Rollout to_rollout(const SampledGroups& sampled);

}  // namespace zerodrift
