// Sampling and scoring under every filter.
#include <cmath>

#include "kernels/op_cases.h"

namespace zerodrift::test::ops {
namespace {

Filter filter_for(Trial& t, int64_t vocabulary) {
  auto filter = t.cycle<Filter>({{},
                                 {.top_k = 1},
                                 {.top_k = 5},
                                 {.top_k = 200},
                                 {.top_p = 0.9},
                                 {.top_p = 1e-9},
                                 {.min_p = 0.1F},
                                 {.min_p = 1},
                                 {.top_k = 40, .top_p = 0.7, .min_p = 0.01F}});
  filter.vocabulary = vocabulary;
  filter.temperature = t.dice.pick({1.0F, 0.6F, 3.0F});
  return filter;
}

// Columns past the vocabulary hold poison.
std::vector<float> logits_for(Trial& t, int64_t rows, int64_t vocabulary, int64_t cols) {
  std::vector<float> logits;
  for (int64_t r = 0; r < rows; ++r) {
    std::vector<float> row = t.values(vocabulary, t.dice.pick({0.0, 0.5, 3.0, 70.0}));
    if (t.dice.flip()) {
      for (float& logit : row) logit = std::round(logit);  // ties across every filter's edge
    }
    row.resize(cols, kPoison);
    logits.insert(logits.end(), row.begin(), row.end());
  }
  return logits;
}

void keep_scores(Trial& t, const std::string& name, const std::vector<TokenScore>& scores) {
  for (const TokenScore& s : scores) {
    t.keep(name,
           {static_cast<double>(s.token), s.logprob, s.full_logprob, s.entropy, s.maximum,
            s.log_sum, s.inverse_sum, s.inverse_kept_sum, static_cast<double>(s.last_kept >> 32),
            static_cast<double>(static_cast<uint32_t>(s.last_kept))});
  }
}

}  // namespace

void tokens(Trial& t) {
  const int64_t vocabulary = t.cycle({1, 2, 15, 16, 37, 260, 1024, 1025, 3001, 9001});
  const int64_t cols = vocabulary + t.dice.pick({0, 12});
  const int64_t rows = t.dice.between(3, 7);
  const Filter filter = filter_for(t, vocabulary);
  const Tensor logits = t.tensor(logits_for(t, rows, vocabulary, cols), cols);

  std::vector<double> uniforms = {0, 1 - 0x1p-53};
  while (std::ssize(uniforms) < rows) uniforms.push_back(t.dice.uniform());
  std::vector<TokenScore> scores(rows);
  t.device.sample(logits, filter, uniforms, scores);
  keep_scores(t, "sampled", scores);

  // Most of these lie outside the kept set, as sampled tokens may after an update.
  std::vector<int32_t> targets = t.dice.indices(rows, vocabulary);
  targets.back() = scores.back().token;
  t.device.score(logits, filter, targets, scores);
  keep_scores(t, "scored", scores);

  std::vector<ScoreGradient> gradients(1);
  while (std::ssize(gradients) < rows) {
    const std::vector<float> terms = t.values(3);
    gradients.push_back({terms[0], t.dice.flip() ? terms[1] : 0, t.dice.flip() ? terms[2] : 0});
  }
  t.device.score_backward(logits, filter, scores, gradients);
  t.keep("dlogits", logits);
}

void tokens_not_finite(Trial& t) {
  const int64_t vocabulary = t.dice.pick({37, 1030});
  const Filter filter = filter_for(t, vocabulary);
  std::vector<float> values = logits_for(t, 5, vocabulary, vocabulary);
  for (int64_t row = 0; const float bad : {kPoison, INFINITY, -INFINITY}) {
    values[row++ * vocabulary + t.dice.between(0, vocabulary - 1)] = bad;
  }
  std::fill_n(values.begin() + 3 * vocabulary, vocabulary, -INFINITY);
  const Tensor logits = t.tensor(values, vocabulary);

  std::vector<TokenScore> sampled(5);
  std::vector<TokenScore> scored(5);
  t.device.sample(logits, filter, std::vector(5, 0.4), sampled);
  t.device.score(logits, filter, t.dice.indices(5, vocabulary), scored);
  for (size_t r = 0; r < sampled.size(); ++r) {
    t.keep("log-probs", {sampled[r].logprob, scored[r].logprob, scored[r].full_logprob});
  }
}

}  // namespace zerodrift::test::ops
