#include <functional>
#include <numeric>
#include <vector>

#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

class Distribution {
 public:
  Distribution(const float* logits, const Filter& filter)
      : logits_(logits), filter_(filter), all_{0, filter.vocabulary} {
    sums_.maximum = scalar::row_max(all_, [&](int64_t j) { return tempered(j); });
    sums_.all = scalar::row_sum(all_, [&](int64_t j) { return weight(j); });
    sums_.weighted = scalar::row_sum(all_, [&](int64_t j) {
      return weight(j) > 0 ? weight(j) * (tempered(j) - sums_.maximum) : 0.0F;
    });
    if (filter.truncates() && std::isfinite(sums_.all)) sums_.last_kept = last_kept();
  }

  int32_t draw(double uniform) const {
    const std::vector<float> kept = kept_weights(-1);
    return scalar::draw(kept.data(), all_.end, uniform, [&](Range range) {
      return scalar::row_sum(range, [&](int64_t j) { return kept[j]; });
    });
  }

  TokenScore score(int32_t token) {
    const std::vector<float> kept = kept_weights(token);
    sums_.kept = scalar::row_sum(all_, [&](int64_t j) { return kept[j]; });
    return scalar::token_score(token, tempered(token), sums_);
  }

 private:
  float tempered(int64_t j) const { return logits_[j] / filter_.temperature; }
  float weight(int64_t j) const { return math::exp(tempered(j) - sums_.maximum); }

  uint64_t last_kept() const {
    std::vector<uint64_t> ranks;
    for (int64_t j = 0; j < all_.end; ++j) ranks.push_back(scalar::rank(logits_[j], j));
    std::sort(ranks.begin(), ranks.end(), std::greater());
    if (filter_.top_k > 0 && filter_.top_k < all_.end) ranks.resize(filter_.top_k);
    if (filter_.top_p < 1) {
      std::vector<int64_t> masses;
      for (const uint64_t rank : ranks) masses.push_back(scalar::mass(weight(scalar::id_of(rank))));
      int64_t wanted = scalar::top_p_mass(filter_, std::reduce(masses.begin(), masses.end()));
      size_t kept = 0;
      while (wanted > 0 && kept < ranks.size()) wanted -= masses[kept++];
      ranks.resize(kept);
    }
    while (weight(scalar::id_of(ranks.back())) < filter_.min_p) ranks.pop_back();
    return ranks.back();
  }

  std::vector<float> kept_weights(int64_t always) const {
    std::vector<float> kept(all_.end);
    for (int64_t j = 0; j < all_.end; ++j) {
      if (j == always || scalar::rank(logits_[j], j) >= sums_.last_kept) kept[j] = weight(j);
    }
    return kept;
  }

  const float* logits_;
  Filter filter_;
  Range all_;
  scalar::SoftmaxSums sums_;
};

}  // namespace

void ReferenceDevice::sample(const Tensor& logits, const Filter& filter,
                             std::span<const double> uniforms, std::span<TokenScore> scores) {
  for (int64_t r = 0; r < logits.rows(); ++r) {
    Distribution distribution(logits.row(r), filter);
    scores[r] = distribution.score(distribution.draw(uniforms[r]));
  }
}

void ReferenceDevice::score(const Tensor& logits, const Filter& filter, Indices tokens,
                            std::span<TokenScore> scores) {
  for (int64_t r = 0; r < logits.rows(); ++r) {
    scores[r] = Distribution(logits.row(r), filter).score(tokens[r]);
  }
}

void ReferenceDevice::score_backward(const Tensor& logits, const Filter& filter,
                                     std::span<const TokenScore> scores,
                                     std::span<const ScoreGradient> gradients) {
  for (int64_t r = 0; r < logits.rows(); ++r) {
    float* row = logits.row(r);
    const TokenScore& score = scores[r];
    const scalar::LogitTerms terms = scalar::logit_terms(filter, score, gradients[r]);
    for (int64_t j = 0; j < filter.vocabulary; ++j) {
      const bool kept = j == score.token || scalar::rank(row[j], j) >= score.last_kept;
      row[j] = scalar::logit_gradient(terms, row[j] / filter.temperature - score.maximum, kept);
    }
    row[score.token] += terms.target;
    std::fill(row + filter.vocabulary, row + logits.cols(), 0.0F);
  }
}

}  // namespace zerodrift
