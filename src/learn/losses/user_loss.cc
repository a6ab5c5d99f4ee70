#include "learn/losses/user_loss.h"

#include <algorithm>

namespace zerodrift {

GivenLoss::GivenLoss(const Options& options, const ModelSpec& spec, const TrainingBatch& batch)
    : options_(options), batch_(batch), filter_(token_filter(options, spec)) {}

bool GivenLoss::has_gradient(int64_t group) const {
  for (const std::vector<float>& gradients : batch_.user_loss.gradients[group]) {
    if (std::ranges::any_of(gradients, [](float one) { return one != 0; })) return true;
  }
  return balance_coefficient() != 0;
}

Loss::TokenGradient GivenLoss::gradient(int64_t group, int64_t trajectory,
                                        std::span<const TokenScore> /*scores*/) const {
  return [&given = batch_.user_loss.gradients[group][trajectory]](
             int64_t token, const TokenScore&) { return ScoreGradient{given[token]}; };
}

int64_t GivenLoss::trained_tokens() const {
  int64_t tokens = 0;
  for (const TrajectoryGroup& group : batch_.groups) {
    for (const Trajectory& one : group.trajectories) {
      if (!is_masked(one, options_)) tokens += one.target_count();
    }
  }
  return tokens;
}

void GivenLoss::measure(std::span<const GroupScores> scores, Metrics& metrics) const {
  metrics.declare("loss", Fold::kSum).add(batch_.user_loss.value);
  Statistic& entropy = metrics.declare("entropy", Fold::kMean);
  for (size_t g = 0; g < scores.size(); ++g) {
    for (size_t c = 0; c < scores[g].size(); ++c) {
      const Trajectory& trajectory = batch_.groups[g].trajectories[c];
      if (is_masked(trajectory, options_)) continue;
      for (const int64_t t : trajectory.targets()) entropy.add(scores[g][c][t].entropy);
    }
  }
}

}  // namespace zerodrift
