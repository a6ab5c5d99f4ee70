// Hooks whose results depend on all that they are shown, so that any change in that shows in a
// run's weights.
#pragma once

#include "zerodrift/trainer.h"

namespace zerodrift::test {

// It picks among the first `rows` rows.
decltype(Hooks::select_prompts) tiny_select_prompts(int64_t rows = 5);
// By turns, a completion gets one advantage, or one for each token.
decltype(Hooks::advantage_func) tiny_advantage_func();
decltype(Hooks::loss_func) tiny_loss_func();

// Like tiny_reward, but all are 0 in about half of the groups.
Scores patchy_reward(const Rollout& rollout, int64_t step);

}  // namespace zerodrift::test
