// Calls to the user's advantage_func and loss_func: what they are shown, and the checks on what
// they return. A bad result is a RunError that names the function.
#pragma once

#include <map>

#include "sources/rollouts/batch.h"

namespace zerodrift {

// The names of those that are set, by their own names in Hooks.
std::map<std::string, std::string> hook_names(const Hooks& hooks);

// `step` counts the updates before the first one on the batch.
PerToken ask_advantages(const Hooks& hooks, const Batch& batch, int64_t step,
                        const Options& options);

// `logprobs` are the live version's. `step` counts the updates before this one.
UserLoss ask_loss(const Hooks& hooks, const TrainingBatch& batch, const ByToken<float>& logprobs,
                  int64_t step, const Options& options);

}  // namespace zerodrift
