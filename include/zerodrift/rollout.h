#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace zerodrift {

using Tokens = std::vector<int32_t>;

struct Completion {
  Tokens tokens;                // with the EOS, if it has one
  std::vector<float> logprobs;  // the sampler's, one per token
  bool finished = false;  // it ended on an EOS or a stop string, rather than at the length limit

  // The rest is for an episode; see environment.h.
  std::vector<bool> is_fed;  // by token, or empty if none is. A fed token has the log-prob 0.
  Tokens own_prompt;         // what its prompt has after the group's
  std::string transcript;

  bool operator==(const Completion&) const = default;
};

// A prompt and its completions.
struct Group {
  int64_t row = 0;  // in the dataset
  Tokens prompt;
  std::vector<Completion> completions;

  bool operator==(const Group&) const = default;
};

// Groups sampled by one whole version of the policy.
struct Rollout {
  int64_t policy_version = 0;
  std::string weights_digest;
  std::vector<Group> groups;

  bool operator==(const Rollout&) const = default;
};

// A sequence for supervised training.
struct Example {
  Tokens tokens;
  std::vector<bool> is_label;  // by token; the first is never predicted, so its entry is not read
};

// One reward function's values for a rollout's completions, in order. An absent value or a NaN
// drops that function's term.
struct Reward {
  std::string name;
  std::vector<std::optional<double>> values;
};

struct Scores {
  std::vector<Reward> rewards;  // in the order of reward_weights
  // Empty, or a JSON object per completion with more fields for its line of rollouts.jsonl.
  std::vector<std::string> notes;
  std::map<std::string, double> metrics;  // more fields for metrics.jsonl
};

// A clearer name: elsewhere, to score a completion is to find its log-probs.
using Rewards = Scores;

}  // namespace zerodrift
