#include "learn/losses/policy_gradient.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/scalar_math.h"

namespace zerodrift {

// One trajectory's terms.
class PolicyGradientLoss::Terms {
 public:
  // `scores` may be empty unless the loss needs whole trajectories.
  Terms(const PolicyGradientLoss& loss, int64_t group, int64_t index,
        std::span<const TokenScore> scores);

  ScoreGradient gradient(int64_t token, const TokenScore& score) const {
    return weight_ == 0 ? ScoreGradient() : term(token, score).gradient;
  }
  void measure(std::span<const TokenScore> scores, Metrics& metrics) const;

 private:
  struct Term {
    double ratio = 1;
    bool clipped_low = false;
    bool clipped_high = false;
    double kl = 0;
    double loss = 0;  // weighted
    ScoreGradient gradient;
  };

  Term term(int64_t token, const TokenScore& score) const;
  double advantage(int64_t token) const {
    return token_advantages_.empty() ? advantage_ : token_advantages_[token];
  }
  double sequence_weight(int64_t token) const {
    return token_advantages_.empty()
               ? sequence_weight_
               : loss_->surrogate_.sequence_weight(advantage(token), clamped_sum_);
  }
  bool too_far_off_policy(double advantage) const { return past_threshold_ && advantage < 0; }
  Surrogate::Term surrogate(int64_t token, const Ratio& ratio, const TokenScore& score) const {
    return loss_->surrogate_.term(sequence_weight(token) * advantage(token), ratio, score.logprob);
  }
  double shared_slope(std::span<const TokenScore> scores) const;
  bool within_cut(const TokenScore& score) const {
    const std::optional<EntropyCut>& cut = loss_->batch_.entropy_cut;
    return !cut || score.entropy >= cut->least;
  }

  const PolicyGradientLoss* loss_;
  const Trajectory* trajectory_;
  std::span<const float> reference_;
  double advantage_;
  std::span<const double> token_advantages_;  // if the tokens have their own
  double weight_;                             // of each target; 0 if the trajectory is masked
  // These come from the scores of the whole trajectory.
  double mean_log_ratio_ = 0;
  double clamped_sum_ = 0;  // of the log-ratios
  double sequence_weight_ = 1;
  double shared_slope_ = 0;
  bool past_threshold_ = false;
};

PolicyGradientLoss::PolicyGradientLoss(const Options& options, const ModelSpec& spec,
                                       const TrainingBatch& batch)
    : options_(options),
      batch_(batch),
      filter_(token_filter(options, spec)),
      surrogate_(options),
      sequence_level_(options.importance_sampling_level == "sequence"),
      entropy_coef_(batch.entropy_coef.value_or(options.entropy_coef)) {
  for (const TrajectoryGroup& group : batch.groups) {
    for (const Trajectory& trajectory : group.trajectories) {
      ++trajectories_;
      if (!is_masked(trajectory, options)) tokens_ += trajectory.target_count();
    }
  }
}

double PolicyGradientLoss::token_weight(const Trajectory& trajectory) const {
  if (is_masked(trajectory, options_)) return 0;
  const std::string& type = options_.loss_type;
  int64_t count = tokens_;
  if (type == "grpo" || type == "sapo") count = trajectories_ * trajectory.target_count();
  if (type == "dr_grpo") count = trajectories_ * options_.max_completion_length;
  if (type == "luspo") count = trajectories_;
  return 1.0 / static_cast<double>(count);
}

bool PolicyGradientLoss::needs_whole_trajectories() const {
  return sequence_level_ || surrogate_.kind() == Surrogate::Kind::kVespo ||
         options_.off_policy_mask_threshold.has_value();
}

bool PolicyGradientLoss::has_gradient(int64_t group) const {
  const bool regularised = options_.beta != 0 || entropy_coef_ != 0;
  const std::vector<double>& advantages = batch_.advantages[group];
  for (size_t i = 0; i < advantages.size(); ++i) {
    if (is_masked(batch_.groups[group].trajectories[i], options_)) continue;
    if (regularised || advantages[i] != 0) return true;
    if (!batch_.token_advantages.empty() &&
        std::ranges::any_of(batch_.token_advantages[group][i],
                            [](double one) { return one != 0; })) {
      return true;
    }
  }
  return balance_coefficient() != 0;
}

Loss::TokenGradient PolicyGradientLoss::gradient(int64_t group, int64_t trajectory,
                                                 std::span<const TokenScore> scores) const {
  return std::bind_front(&Terms::gradient, Terms(*this, group, trajectory, scores));
}

void PolicyGradientLoss::measure(std::span<const GroupScores> scores, Metrics& metrics) const {
  for (int64_t g = 0; g < std::ssize(scores); ++g) {
    for (int64_t c = 0; c < std::ssize(scores[g]); ++c) {
      Terms(*this, g, c, scores[g][c]).measure(scores[g][c], metrics);
    }
  }
}

PolicyGradientLoss::Terms::Terms(const PolicyGradientLoss& loss, int64_t group, int64_t index,
                                 std::span<const TokenScore> scores)
    : loss_(&loss),
      trajectory_(&loss.batch_.groups[group].trajectories[index]),
      advantage_(loss.batch_.advantages[group][index]),
      weight_(loss.token_weight(*trajectory_)) {
  const auto& reference = loss.batch_.reference_logprobs;
  if (!reference.empty()) reference_ = reference[group][index];
  if (!loss.batch_.token_advantages.empty()) {
    token_advantages_ = loss.batch_.token_advantages[group][index];
  }
  if (scores.empty() || weight_ == 0) return;
  for (const int64_t t : trajectory_->targets()) {
    const double log_ratio = double{scores[t].logprob} - trajectory_->logprobs[t];
    mean_log_ratio_ += log_ratio;
    clamped_sum_ += std::clamp(log_ratio, -kLargestLogRatio, kLargestLogRatio);
  }
  mean_log_ratio_ /= static_cast<double>(trajectory_->target_count());
  sequence_weight_ = loss.surrogate_.sequence_weight(advantage_, clamped_sum_);
  const std::optional<double>& threshold = loss.options_.off_policy_mask_threshold;
  past_threshold_ = threshold && -mean_log_ratio_ > *threshold;
  if (loss.sequence_level_ && loss.surrogate_.through_ratio()) shared_slope_ = shared_slope(scores);
}

// With a sequence-level ratio s, each selected token has a term in s, and s depends on each of the
// n log-probs by s / n. So every token gets the same share of the terms' slopes.
double PolicyGradientLoss::Terms::shared_slope(std::span<const TokenScore> scores) const {
  const Ratio ratio(mean_log_ratio_);
  const auto count = static_cast<double>(trajectory_->target_count());
  double selected = 0;
  double sum = 0;
  double slope = 0;
  for (const int64_t t : trajectory_->targets()) {
    if (!within_cut(scores[t]) || too_far_off_policy(advantage(t))) continue;
    slope = surrogate(t, ratio, scores[t]).slope;
    sum += slope;
    ++selected;
  }
  return token_advantages_.empty() ? selected / count * slope : sum / count;  // one slope, or many
}

PolicyGradientLoss::Terms::Term PolicyGradientLoss::Terms::term(int64_t token,
                                                                const TokenScore& score) const {
  const Options& options = loss_->options_;
  const Ratio own(double{score.logprob} - trajectory_->logprobs[token]);
  const Ratio ratio = loss_->sequence_level_ ? Ratio(mean_log_ratio_) : own;
  const Surrogate::Term policy = surrogate(token, ratio, score);
  const bool selected = within_cut(score);

  Term term{ratio.value, policy.clipped_low, policy.clipped_high};
  double dlogprob = 0;
  if (selected && !too_far_off_policy(advantage(token))) {
    term.loss = policy.loss;
    dlogprob = policy.slope;
  }
  if (loss_->sequence_level_ && loss_->surrogate_.through_ratio()) dlogprob = shared_slope_;

  double dfull = 0;
  if (!reference_.empty()) {
    const double gap = double{reference_[token]} - score.full_logprob;
    const double grown = math::exp(gap);
    const Ratio correction = options.use_bias_correction_kl ? own : Ratio(0);
    term.kl = (grown - gap - 1) * correction.value;
    term.loss += options.beta * term.kl;
    dfull = options.beta * (1 - grown) * correction.value;
    if (options.use_bias_correction_kl) dlogprob += options.beta * (grown - gap - 1) * own.slope;
  }

  const std::optional<EntropyCut>& cut = loss_->batch_.entropy_cut;
  const auto tokens = static_cast<double>(cut ? cut->tokens : loss_->tokens_);
  const double dentropy = selected ? -loss_->entropy_coef_ / tokens : 0;
  term.loss = weight_ * term.loss + dentropy * score.entropy;
  term.gradient = {static_cast<float>(weight_ * dlogprob), static_cast<float>(weight_ * dfull),
                   static_cast<float>(dentropy)};
  return term;
}

void PolicyGradientLoss::Terms::measure(std::span<const TokenScore> scores,
                                        Metrics& metrics) const {
  Statistic& loss = metrics.declare("loss", Fold::kSum);
  Statistic& entropy = metrics.declare("entropy", Fold::kMean);
  Statistic& least = metrics.declare("ratio/min", Fold::kMin);
  Statistic& mean = metrics.declare("ratio/mean", Fold::kMean);
  Statistic& most = metrics.declare("ratio/max", Fold::kMax);
  Statistic& low = metrics.declare("clip_ratio/low_mean", Fold::kMean);
  Statistic& high = metrics.declare("clip_ratio/high_mean", Fold::kMean);
  Statistic& region = metrics.declare("clip_ratio/region_mean", Fold::kMean);
  const auto mean_if = [&](bool wanted, const char* name) {
    return wanted ? &metrics.declare(name, Fold::kMean) : nullptr;
  };
  const Surrogate::Kind kind = loss_->surrogate_.kind();
  Statistic* capped = mean_if(kind == Surrogate::Kind::kCispo, "cispo_clip_ratio");
  Statistic* kl = mean_if(!reference_.empty(), "kl");
  Statistic* top_entropy = mean_if(loss_->batch_.entropy_cut.has_value(), kTopEntropyMetric);
  if (Statistic* phi = mean_if(kind == Surrogate::Kind::kVespo, "vespo/phi_seq_mean")) {
    phi->add(sequence_weight_);
  }
  if (Statistic* left_out = mean_if(loss_->options_.off_policy_mask_threshold.has_value(),
                                    "off_policy_masked_ratio")) {
    left_out->add(too_far_off_policy(advantage_) ? 1 : 0);
  }
  Statistic& least_low = metrics.declare("clip_ratio/low_min", Fold::kMin);
  Statistic& most_high = metrics.declare("clip_ratio/high_max", Fold::kMax);

  // Clipping is counted once per ratio: per token, or per completion, even a masked one.
  Statistic own_low(Fold::kMean);
  Statistic own_high(Fold::kMean);
  const auto count_clipping = [&](const Term& one) {
    own_low.add(one.clipped_low ? 1 : 0);
    own_high.add(one.clipped_high ? 1 : 0);
    region.add(one.clipped_low || one.clipped_high ? 1 : 0);
    if (capped != nullptr) capped->add(one.clipped_high ? 1 : 0);
  };
  const std::vector<int64_t> targets =
      weight_ == 0 ? std::vector<int64_t>() : trajectory_->targets();
  if (loss_->sequence_level_)
    count_clipping(targets.empty() ? Term() : term(targets[0], scores[targets[0]]));
  for (const int64_t t : targets) {
    const Term one = term(t, scores[t]);
    loss.add(one.loss);
    entropy.add(scores[t].entropy);
    if (top_entropy != nullptr && within_cut(scores[t])) top_entropy->add(scores[t].entropy);
    for (Statistic* ratio : {&least, &mean, &most}) ratio->add(one.ratio);
    if (kl != nullptr) kl->add(one.kl);
    if (!loss_->sequence_level_) count_clipping(one);
  }
  if (std::isnan(own_low.value())) return;
  low.merge(own_low);
  high.merge(own_high);
  least_low.add(own_low.value());
  most_high.add(own_high.value());
}

EntropyCut top_entropy_cut(const Options& options, std::span<const TrajectoryGroup> groups,
                           std::span<const GroupScores> scores) {
  std::vector<float> entropies;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < scores[g].size(); ++c) {
      const Trajectory& trajectory = groups[g].trajectories[c];
      if (is_masked(trajectory, options)) continue;
      for (const int64_t t : trajectory.targets()) entropies.push_back(scores[g][c][t].entropy);
    }
  }
  std::erase_if(entropies, [](float entropy) { return std::isnan(entropy); });  // cannot be ranked
  if (entropies.empty()) return {};
  // A quantile that falls between two values keeps the greater one. The margin puts a rank such as
  // 0.29 * 100 at 29, where rounding leaves it just short.
  const double rank = options.top_entropy_quantile * static_cast<double>(entropies.size() - 1);
  const auto least = entropies.begin() + static_cast<int64_t>(rank + 1e-6);
  std::ranges::nth_element(entropies, least, std::greater());
  return {*least, std::ranges::count_if(entropies, [&](float other) { return other >= *least; })};
}

}  // namespace zerodrift
