#include "learn/objective.h"

#include <algorithm>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

constexpr double kLargestLogRatio = 20;
constexpr double kUsualCap = 5;  // of cispo's ratios

// exp of a clamped log-ratio, and its derivative, which is 0 where the clamp holds.
struct Ratio {
  explicit Ratio(double log_ratio)
      : value(math::exp(std::clamp(log_ratio, -kLargestLogRatio, kLargestLogRatio))),
        slope(std::abs(log_ratio) > kLargestLogRatio ? 0 : value) {}
  double value;
  double slope;
};

}  // namespace

Objective::Objective(const Options& options, std::span<const Example> examples)
    : options_(options),
      cispo_(options.loss_type == "cispo"),
      sequence_level_(options.importance_sampling_level == "sequence"),
      balance_weight_(options.router_aux_loss_coef / static_cast<double>(examples.size())) {
  for (const Example& example : examples) {
    for (const Completion& completion : example.group->completions) {
      ++completions_;
      if (!masked(completion)) tokens_ += std::ssize(completion.tokens);
    }
  }
}

bool Objective::masked(const Completion& completion) const {
  return completion.tokens.empty() || (options_.mask_truncated_completions && !completion.finished);
}

double Objective::token_weight(const Completion& completion) const {
  if (masked(completion)) return 0;
  int64_t count = tokens_;
  if (options_.loss_type == "grpo") count = completions_ * std::ssize(completion.tokens);
  if (options_.loss_type == "dr_grpo") count = completions_ * options_.max_completion_length;
  return 1.0 / static_cast<double>(count);
}

bool Objective::teaches(const Example& example) const {
  const bool regularised = options_.beta != 0 || options_.entropy_coef != 0;
  for (size_t i = 0; i < example.advantages.size(); ++i) {
    if (!masked(example.group->completions[i]) && (regularised || example.advantages[i] != 0)) {
      return true;
    }
  }
  return balance_weight_ != 0;
}

struct Objective::Terms::Term {
  double ratio = 1;
  bool clipped_low = false;
  bool clipped_high = false;
  double kl = 0;
  double loss = 0;  // weighted
  ScoreGradient gradient;
};

Objective::Terms::Terms(const Objective& objective, const Example& example, size_t completion,
                        std::span<const TokenScore> scores)
    : objective_(&objective),
      completion_(&example.group->completions[completion]),
      advantage_(example.advantages[completion]),
      weight_(objective.token_weight(*completion_)) {
  if (!example.reference.empty()) reference_ = example.reference[completion];
  for (size_t t = 0; t < scores.size(); ++t) {
    mean_log_ratio_ += double{scores[t].logprob} - completion_->logprobs[t];
  }
  if (!scores.empty()) mean_log_ratio_ /= static_cast<double>(scores.size());
}

// With a sequence-level ratio s, each of a completion's n tokens has a term in s, and s depends on
// each log-prob by s / n. So the gradient has the same form as with token-level ratios.
Objective::Terms::Term Objective::Terms::term(int64_t token, const TokenScore& score) const {
  const Options& options = objective_->options_;
  const Ratio own(double{score.logprob} - completion_->logprobs[token]);
  const Ratio ratio = objective_->sequence_level_ ? Ratio(mean_log_ratio_) : own;
  const double high =
      options.epsilon_high.value_or(objective_->cispo_ ? kUsualCap : options.epsilon);

  Term term{.ratio = ratio.value};
  double dlogprob = 0;
  if (objective_->cispo_) {
    term.clipped_high = ratio.value > high && advantage_ > 0;
    dlogprob = -advantage_ * std::min(ratio.value, high);
    term.loss = dlogprob * score.logprob;
  } else {
    term.clipped_low = ratio.value < 1 - options.epsilon && advantage_ < 0;
    term.clipped_high = ratio.value > 1 + high && advantage_ > 0;
    const bool clipped = term.clipped_low || term.clipped_high;
    term.loss = -advantage_ *
                (clipped ? std::clamp(ratio.value, 1 - options.epsilon, 1 + high) : ratio.value);
    dlogprob = clipped ? 0 : -advantage_ * ratio.slope;
  }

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

  const double dentropy = -options.entropy_coef / static_cast<double>(objective_->tokens_);
  term.loss = weight_ * term.loss + dentropy * score.entropy;
  term.gradient = {static_cast<float>(weight_ * dlogprob), static_cast<float>(weight_ * dfull),
                   static_cast<float>(dentropy)};
  return term;
}

ScoreGradient Objective::Terms::gradient(int64_t token, const TokenScore& score) const {
  return weight_ == 0 ? ScoreGradient() : term(token, score).gradient;
}

void Objective::Terms::measure(std::span<const TokenScore> scores, Metrics& metrics) const {
  Statistic& loss = metrics.declare("loss", Fold::kSum);
  Statistic& entropy = metrics.declare("entropy", Fold::kMean);
  Statistic& least = metrics.declare("ratio/min", Fold::kMin);
  Statistic& mean = metrics.declare("ratio/mean", Fold::kMean);
  Statistic& most = metrics.declare("ratio/max", Fold::kMax);
  Statistic& low = metrics.declare("clip_ratio/low_mean", Fold::kMean);
  Statistic& high = metrics.declare("clip_ratio/high_mean", Fold::kMean);
  Statistic& region = metrics.declare("clip_ratio/region_mean", Fold::kMean);
  Statistic* capped =
      objective_->cispo_ ? &metrics.declare("cispo_clip_ratio", Fold::kMean) : nullptr;
  Statistic* kl = reference_.empty() ? nullptr : &metrics.declare("kl", Fold::kMean);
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
  if (objective_->sequence_level_) count_clipping(weight_ == 0 ? Term() : term(0, scores[0]));
  for (int64_t t = 0; t < std::ssize(scores) && weight_ != 0; ++t) {
    const Term one = term(t, scores[t]);
    loss.add(one.loss);
    entropy.add(scores[t].entropy);
    for (Statistic* ratio : {&least, &mean, &most}) ratio->add(one.ratio);
    if (kl != nullptr) kl->add(one.kl);
    if (!objective_->sequence_level_) count_clipping(one);
  }
  if (std::isnan(own_low.value())) return;
  low.merge(own_low);
  high.merge(own_high);
  least_low.add(own_low.value());
  most_high.add(own_high.value());
}

}  // namespace zerodrift
