#pragma once

#include "learn/losses/loss.h"

namespace zerodrift {

// Whether the options ask for training on given examples, rather than on the policy's rollouts.
bool is_supervised(const Options& options);

// The mean negative log-likelihood of the update's labels, which are its trajectories' targets.
// Under `dft` each term is weighted by its label's probability, which is held constant.
class SupervisedLoss : public Loss {
 public:
  SupervisedLoss(const Options& options, const ModelSpec& spec,
                 std::span<const TrajectoryGroup> examples);

  // Every row of the output head takes part, as in transformers.
  Filter filter() const override { return {.vocabulary = vocabulary_}; }
  bool has_gradient(int64_t /*group*/) const override { return true; }
  bool needs_whole_trajectories() const override { return false; }
  TokenGradient gradient(int64_t group, int64_t trajectory,
                         std::span<const TokenScore> scores) const override;
  double balance_coefficient() const override { return balance_coefficient_; }
  int64_t trained_tokens() const override { return labels_; }
  void measure(std::span<const GroupScores> scores, Metrics& metrics) const override;
  // The same, but `loss` is a mean like the others, to which the labels of more batches can be
  // added.
  void measure_labels(std::span<const GroupScores> scores, Metrics& metrics) const;

 private:
  double weight(const TokenScore& score) const;

  std::span<const TrajectoryGroup> examples_;
  int64_t vocabulary_;
  double balance_coefficient_;
  bool weighted_;
  int64_t labels_ = 0;
};

}  // namespace zerodrift
