#include "learn/losses/supervised.h"

#include "base/scalar_math.h"

namespace zerodrift {

bool is_supervised(const Options& options) {
  return options.loss_type == "nll" || options.loss_type == "dft";
}

SupervisedLoss::SupervisedLoss(const Options& options, const ModelSpec& spec,
                               std::span<const TrajectoryGroup> examples)
    : examples_(examples),
      vocabulary_(spec.vocabulary),
      balance_coefficient_(options.router_aux_loss_coef),
      weighted_(options.loss_type == "dft") {
  for (const TrajectoryGroup& example : examples) labels_ += example.trajectories[0].target_count();
}

double SupervisedLoss::weight(const TokenScore& score) const {
  return weighted_ ? math::exp(double{score.logprob}) : 1;
}

Loss::TokenGradient SupervisedLoss::gradient(int64_t /*group*/, int64_t /*trajectory*/,
                                             std::span<const TokenScore> /*scores*/) const {
  return [this](int64_t, const TokenScore& score) {
    return ScoreGradient{static_cast<float>(-weight(score) / static_cast<double>(labels_))};
  };
}

void SupervisedLoss::measure(std::span<const GroupScores> scores, Metrics& metrics) const {
  Metrics means;
  measure_labels(scores, means);
  // As sums, since the learner adds the balance loss to `loss`.
  for (const auto& [name, value] : means.values()) metrics.declare(name, Fold::kSum).add(value);
}

void SupervisedLoss::measure_labels(std::span<const GroupScores> scores, Metrics& metrics) const {
  Statistic& mean = metrics.declare("loss", Fold::kMean);
  Statistic& entropy = metrics.declare("entropy", Fold::kMean);
  Statistic& accuracy = metrics.declare("mean_token_accuracy", Fold::kMean);
  for (size_t g = 0; g < scores.size(); ++g) {
    for (const int64_t t : examples_[g].trajectories[0].targets()) {
      const TokenScore& score = scores[g][0][t];
      mean.add(-weight(score) * score.logprob);
      entropy.add(score.entropy);
      // A log-prob is (logit - maximum) - log_sum, so this holds if no token is likelier.
      accuracy.add(score.full_logprob == -score.log_sum ? 1 : 0);
    }
  }
}

}  // namespace zerodrift
