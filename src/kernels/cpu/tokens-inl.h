// From a row of logits to a token, its log-prob and their gradient.

HWY_INLINE Vec tempered(Vec logits, const Filter& filter) {
  return filter.temperature == 1 ? logits : logits / all(filter.temperature);
}

// Selects the tokens whose rank is at least `last_kept`.
class KeptTokens {
 public:
  KeptTokens(const float* logits, uint64_t last_kept)
      : id_(scalar::id_of(last_kept)), logit_(last_kept != 0 ? logits[id_] : -math::kInfinity) {}

  // `value` for the kept ones among the tokens from `first` on, else 0.
  HWY_INLINE Vec select(Vec logits, int64_t first, Vec value) const {
    const auto early = hn::FirstN(kFloats, std::clamp<int64_t>(id_ + 1 - first, 0, kLanes));
    return hn::IfThenElseZero(hn::Or(logits > all(logit_), hn::And(logits == all(logit_), early)),
                              value);
  }

 private:
  int64_t id_;
  float logit_;
};

class Distribution {
 public:
  Distribution(const float* logits, const Filter& filter, Scratch& scratch)
      : logits_(logits), filter_(filter), weights_(scratch.floats(filter.vocabulary + kLanes)) {
    const Range ids{0, filter.vocabulary};
    // The temperature is positive, so dividing keeps the order.
    sums_.maximum = row_max(logits, ids.end) / filter.temperature + 0.0F;
    const Vec maximum = all(sums_.maximum);
    float* weights = weights_;
    sums_.weighted = row_sum(ids, [&](int64_t j, int64_t n) {
      const Vec shifted = tempered(load(logits + j, n), filter) - maximum;
      const Vec weight = exp(shifted);
      store(weight, weights + j);
      return hn::IfThenElseZero(weight > zero(), weight * shifted);
    });
    sums_.kept = sums_.all = sum(ids);
    if (!filter.truncates() || !std::isfinite(sums_.all)) return;
    sums_.last_kept = find_last_kept(filter, logits, weights, scratch.ranks);
    const KeptTokens kept(logits, sums_.last_kept);
    sums_.kept = row_sum(ids, [&](int64_t j, int64_t n) {
      const Vec weight = kept.select(load(logits + j, n), j, load(weights + j));
      store(weight, weights + j);
      return weight;
    });
  }

  int32_t draw(double uniform) const {
    return scalar::draw(weights_, filter_.vocabulary, uniform, [&](Range range) {
      return range.size() == filter_.vocabulary ? sums_.kept : sum(range);
    });
  }

  TokenScore score(int32_t token) {
    const float z = logits_[token] / filter_.temperature;
    if (scalar::rank(logits_[token], token) < sums_.last_kept) {
      weights_[token] = math::exp(z - sums_.maximum);
      sums_.kept = sum({0, filter_.vocabulary});
    }
    return scalar::token_score(token, z, sums_);
  }

 private:
  double sum(Range range) const {
    return row_sum(range, [&](int64_t j, int64_t) { return load(weights_ + j); });
  }

  const float* logits_;
  const Filter& filter_;
  float* weights_;  // exp(z - maximum), or 0 for a token that is not kept
  scalar::SoftmaxSums sums_;
};

void CpuDevice::sample(const Tensor& logits, const Filter& filter, std::span<const double> uniforms,
                       std::span<TokenScore> scores) {
  for_ranges(logits.rows(), 4 * logits.cols() + 256, [&](Range rows, Scratch& scratch) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      Distribution distribution(logits.row(r), filter, scratch);
      scores[r] = distribution.score(distribution.draw(uniforms[r]));
    }
  });
}

void CpuDevice::score(const Tensor& logits, const Filter& filter, Indices tokens,
                      std::span<TokenScore> scores) {
  for_ranges(logits.rows(), 4 * logits.cols() + 256, [&](Range rows, Scratch& scratch) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      scores[r] = Distribution(logits.row(r), filter, scratch).score(tokens[r]);
    }
  });
}

void CpuDevice::score_backward(const Tensor& logits, const Filter& filter,
                               std::span<const TokenScore> scores,
                               std::span<const ScoreGradient> gradients) {
  for_rows(logits.rows(), 4 * logits.cols(), [&](int64_t r) {
    float* row = logits.row(r);
    const TokenScore score = scores[r];
    const scalar::LogitTerms terms = scalar::logit_terms(filter, score, gradients[r]);
    const auto gradient = [&](Vec logit, Vec kept_term) {
      const Vec shifted = tempered(logit, filter) - all(score.maximum);
      const Vec weight = exp(shifted);
      const Vec factor = fma(all(terms.slope), shifted, all(terms.all)) + kept_term;
      return hn::IfThenElseZero(weight > zero(), weight * factor);
    };
    const KeptTokens kept(row, score.last_kept);
    const float own = hn::GetLane(gradient(all(row[score.token]), all(terms.kept)));
    for_vectors({0, filter.vocabulary}, [&](int64_t j, int64_t n) {
      const Vec logit = load(row + j, n);
      store(gradient(logit, kept.select(logit, j, all(terms.kept))), row + j, n);
    });
    row[score.token] = own + terms.target;
    std::fill(row + filter.vocabulary, row + logits.cols(), 0.0F);
  });
}
