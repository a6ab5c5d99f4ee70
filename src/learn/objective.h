#pragma once

#include <span>
#include <vector>

#include "kernels/arguments.h"
#include "learn/metrics.h"
#include "zerodrift/options.h"
#include "zerodrift/rollout.h"

namespace zerodrift {

// A group to learn from. Its completions' log-probs are the old policy's.
struct Example {
  const Group* group = nullptr;
  std::vector<double> advantages;             // by completion
  std::vector<std::vector<float>> reference;  // unfiltered log-probs; empty without a KL term
};

// The loss of one update, token by token, in FP64.
class Objective {
 public:
  // The normalisers count all of `examples`, however they are batched later.
  Objective(const Options& options, std::span<const Example> examples);

  // One completion's terms.
  class Terms {
   public:
    // `scores` may be empty unless needs_whole_completions().
    Terms(const Objective& objective, const Example& example, size_t completion,
          std::span<const TokenScore> scores);

    ScoreGradient gradient(int64_t token, const TokenScore& score) const;
    void measure(std::span<const TokenScore> scores, Metrics& metrics) const;

   private:
    struct Term;
    Term term(int64_t token, const TokenScore& score) const;

    const Objective* objective_;
    const Completion* completion_;
    std::span<const float> reference_;
    double advantage_;
    double weight_;  // of each token; 0 if the completion is masked
    double mean_log_ratio_ = 0;
  };

  // Whether a token's gradient depends on the scores of its completion's other tokens.
  bool needs_whole_completions() const { return sequence_level_; }
  // Whether the example's gradient can be anything but zero.
  bool teaches(const Example& example) const;
  // Of each group's balance loss.
  double balance_weight() const { return balance_weight_; }
  int64_t trained_tokens() const { return tokens_; }

 private:
  bool masked(const Completion& completion) const;
  double token_weight(const Completion& completion) const;

  const Options& options_;
  bool cispo_;
  bool sequence_level_;
  double balance_weight_;
  int64_t completions_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace zerodrift
