// Where your own code can take over a part of GRPO. A run records whatever these return, so verify
// needs none of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "zerodrift/rollout.h"

namespace zerodrift {

// Numbers by completion, and then by token. Completions run over the groups, in order.
using PerToken = std::vector<std::vector<double>>;

struct ScoredGroup {
  int64_t step = 0;  // the updates before the first one on its batch
  int64_t row = 0;
  std::vector<std::optional<double>> rewards;  // each completion's weighted sum
};

// One whole update.
struct LossInput {
  int64_t step = 0;       // the updates before it
  PerToken logprobs;      // under the weights that are being updated
  PerToken old_logprobs;  // under those that sampled
  PerToken ref_logprobs;  // empty if beta is 0
  PerToken advantages;
  PerToken mask;  // 1 for a token that the built-in losses would train on, else 0
};

struct LossOutput {
  double loss = 0;
  PerToken gradients;  // of the loss, by `logprobs`
};

template <class Signature>
struct Hook {
  std::string name;  // for messages; a resume refuses another
  std::function<Signature> call;
};

// Each may be empty, and is called on the thread that called train().
struct Hooks {
  // Returns `count` rows for the batch whose first update follows `step` others. The history has
  // the groups of every batch more than rollout_ahead before it, and those of its own earlier
  // tries. Of a finished batch, the groups that dynamic sampling kept come before the others.
  Hook<std::vector<int64_t>(int64_t step, int64_t count, std::span<const ScoredGroup> history)>
      select_prompts;
  // Returns one advantage for each completion, or one for each of its tokens, from -1e15 to 1e15.
  Hook<PerToken(const Rollout& rollout, std::span<const ScoredGroup> scored)> advantage_func;
  Hook<LossOutput(const LossInput& input)> loss_func;
};

}  // namespace zerodrift
