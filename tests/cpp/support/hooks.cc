#include "support/hooks.h"

#include <algorithm>

#include "support/rig.h"

namespace zerodrift::test {

decltype(Hooks::select_prompts) tiny_select_prompts(int64_t rows) {
  return {"pick", [rows](int64_t step, int64_t count, std::span<const ScoredGroup> history) {
            int64_t hash = step;
            for (const ScoredGroup& group : history) {
              const auto reward = static_cast<int64_t>(1000 * group.rewards[0].value_or(0));
              hash = (31 * hash + 7 * group.step + group.row + reward) % 1009;
            }
            std::vector<int64_t> chosen(count);
            for (int64_t i = 0; i < count; ++i) chosen[i] = (hash + 2 * i) % rows;
            return chosen;
          }};
}

decltype(Hooks::advantage_func) tiny_advantage_func() {
  return {"credit", [](const Rollout& rollout, std::span<const ScoredGroup> scored) {
            PerToken all;
            for (size_t g = 0; g < scored.size(); ++g) {
              for (size_t c = 0; c < scored[g].rewards.size(); ++c) {
                double value = scored[g].rewards[c].value_or(0) - 0.4 +
                               0.01 * static_cast<double>(scored[g].step);
                all.emplace_back(c % 2 == 0 ? 1 : rollout.groups[g].completions[c].tokens.size());
                for (double& advantage : all.back()) advantage = (value *= 0.9);
              }
            }
            return all;
          }};
}

decltype(Hooks::loss_func) tiny_loss_func() {
  return {"objective", [](const LossInput& in) {
            LossOutput out{static_cast<double>(in.step), in.logprobs};
            for (size_t i = 0; i < in.logprobs.size(); ++i) {
              for (size_t t = 0; t < in.logprobs[i].size(); ++t) {
                const double logprob = in.logprobs[i][t];
                double slope = logprob - in.old_logprobs[i][t] - in.advantages[i][t] / 3;
                if (!in.ref_logprobs.empty()) slope += logprob - in.ref_logprobs[i][t];
                out.gradients[i][t] = in.mask[i][t] * slope;
                out.loss += out.gradients[i][t] * logprob;
              }
            }
            return out;
          }};
}

Scores patchy_reward(const Rollout& rollout, int64_t step) {
  Scores scores = tiny_reward(rollout, step);
  auto values = scores.rewards[0].values.begin();
  for (const Group& group : rollout.groups) {
    if (group.completions[0].tokens[0] % 2 == 0) std::fill_n(values, group.completions.size(), 0.0);
    values += std::ssize(group.completions);
  }
  return scores;
}

}  // namespace zerodrift::test
