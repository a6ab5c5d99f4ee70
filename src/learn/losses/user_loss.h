#pragma once

#include "learn/losses/loss.h"

namespace zerodrift {

// The batch's user_loss: its value and its derivatives were worked out before the backward pass.
class GivenLoss : public Loss {
 public:
  GivenLoss(const Options& options, const ModelSpec& spec, const TrainingBatch& batch);

  Filter filter() const override { return filter_; }
  bool has_gradient(int64_t group) const override;
  bool needs_whole_trajectories() const override { return false; }
  TokenGradient gradient(int64_t group, int64_t trajectory,
                         std::span<const TokenScore> scores) const override;
  double balance_coefficient() const override { return options_.router_aux_loss_coef; }
  int64_t trained_tokens() const override;
  void measure(std::span<const GroupScores> scores, Metrics& metrics) const override;

 private:
  const Options& options_;
  const TrainingBatch& batch_;
  Filter filter_;
};

}  // namespace zerodrift
