// The parts of the contract that every device computes one number at a time, from one source.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "base/scalar_math.h"
#include "kernels/arguments.h"

namespace zerodrift::scalar {

ZD_PORTABLE float rounded(float x, Precision precision) {
  return precision == Precision::kBfloat16 ? math::round_bfloat16(x) : x;
}

// A stored element is a float, or the bits of a BF16 value.
ZD_PORTABLE float widen(float value) { return value; }
ZD_PORTABLE float widen(uint16_t bits) { return math::from_bfloat16(bits); }
ZD_PORTABLE void put(float value, float& element) { element = value; }
ZD_PORTABLE void put(float value, uint16_t& element) { element = math::to_bfloat16(value); }

// The row sum of term(i) over `range`. Blocks and lanes are counted from index 0, wherever the
// range begins.
template <class Term>
double row_sum(Range range, const Term& term) {
  double total = 0;
  for (int64_t block = range.begin / kRowBlock; block * kRowBlock < range.end; ++block) {
    std::array<float, kRowLanes> lanes{};
    const Range part = piece(block, kRowBlock, range.end).within(range);
    for (int64_t i = part.begin; i < part.end; ++i) lanes[i % kRowLanes] += term(i);
    total += fold_lanes(lanes);
  }
  return total;
}

// The largest term that is not NaN. A zero comes out as +0, so the order of search cannot matter.
template <class Term>
float row_max(Range range, const Term& term) {
  float best = -math::kInfinity;
  for (int64_t i = range.begin; i < range.end; ++i) {
    const float value = term(i);
    if (value > best) best = value;
  }
  return best + 0.0F;
}

ZD_PORTABLE float inverse_rms(double squares, int64_t width, float epsilon) {
  return static_cast<float>(1.0 / std::sqrt(squares / static_cast<double>(width) + epsilon));
}

ZD_PORTABLE float mean(double sum, int64_t width) {
  return static_cast<float>(sum / static_cast<double>(width));
}

ZD_PORTABLE float inverse(double sum) { return static_cast<float>(1.0 / sum); }

// <a, v> / (|v|^2 + epsilon)
ZD_PORTABLE float along(double dot, double squares) {
  return static_cast<float>(dot / (squares + ValueComponent::kEpsilon));
}

// --- Gates ---

// GELU's tanh form is g * sigmoid(kGeluLinear * g + kGeluCubic * g^3).
inline constexpr float kGeluLinear =
    static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
inline constexpr float kGeluCubic =
    static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi * 0.044715);

// A function's value at a point, and its derivative there.
struct Tangent {
  float value;
  float slope;
};

// g * sigmoid(z), for a z whose derivative times g is `growth`.
ZD_PORTABLE Tangent self_gated(float g, float z, float growth) {
  const float s = math::sigmoid(z);
  return {g * s, s * std::fma(growth, 1.0F - s, 1.0F)};
}

ZD_PORTABLE Tangent unscaled_activation(const Gate& gate, float g) {
  switch (gate.activation) {
    case Activation::kSigmoid: {
      const float s = math::sigmoid(g);
      return {s, s * (1.0F - s)};
    }
    case Activation::kGelu:
      return self_gated(g, g * std::fma(kGeluCubic, g * g, kGeluLinear),
                        g * std::fma(3 * kGeluCubic, g * g, kGeluLinear));
    case Activation::kTanh: {
      const float t = math::tanh(gate.sharpness * g);
      return {t, gate.sharpness * std::fma(-t, t, 1.0F)};
    }
    case Activation::kClampedSilu: {
      const float m = g > gate.limit ? gate.limit : g;
      const Tangent free = self_gated(m, gate.sharpness * m, gate.sharpness * m);
      return {free.value, g > gate.limit ? 0.0F : free.slope};
    }
    default:
      return self_gated(g, g, g);
  }
}

ZD_PORTABLE Tangent activation(const Gate& gate, float g) {
  const Tangent unscaled = unscaled_activation(gate, g);
  return {gate.scale * unscaled.value, gate.scale * unscaled.slope};
}

ZD_PORTABLE bool is_clamped(const Gate& gate, float x) {
  return gate.activation == Activation::kClampedSilu && std::abs(x) > gate.limit;
}

// What a gate multiplies.
ZD_PORTABLE float gated(const Gate& gate, float x) {
  if (gate.activation != Activation::kClampedSilu) return x;
  return (is_clamped(gate, x) ? std::copysign(gate.limit, x) : x) + 1.0F;
}

// --- Sinks and decay ---

// Puts the sink into a head's maximum and 1 / sum, and returns the share that its keys keep.
ZD_PORTABLE float add_sink(float sink, float* softmax) {
  const float maximum = sink > softmax[0] ? sink : softmax[0];
  const double keys = double{math::exp(softmax[0] - maximum)} / softmax[1];
  const double sum = keys + math::exp(sink - maximum);
  softmax[0] = maximum;
  softmax[1] = inverse(sum);
  return static_cast<float>(keys / sum);
}

// `dot` is <dy, y>.
ZD_PORTABLE float sink_gradient(float sink, const float* softmax, double dot) {
  return -(math::exp(sink - softmax[0]) * softmax[1]) * static_cast<float>(dot);
}

struct DecayTerms {
  float value;
  float by_x;  // its derivatives
  float by_log_rate;
};

ZD_PORTABLE DecayTerms decay(float x, float log_rate, float bias) {
  const float rate = -math::exp(log_rate);
  const float exponent = rate * math::softplus(x + bias);
  const float value = math::exp(exponent);
  return {value, value * (rate * math::sigmoid(x + bias)), value * exponent};
}

inline DecayTerms decay(const Decay& all, int64_t element) {
  const int64_t head = element % all.x.cols();
  return decay(all.x.data()[element], all.log_rate.data()[head], all.bias.data()[head]);
}

// --- Tokens ---

// Orders tokens: a larger logit ranks higher, and among equal logits the lower id does.
ZD_PORTABLE uint64_t rank(float logit, int64_t id) {
  const auto bits = std::bit_cast<uint32_t>(logit + 0.0F);
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(id);
}

ZD_PORTABLE int64_t id_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

// Top-p counts in whole units of 2^-36 of the likeliest token, so its sums have no order.
ZD_PORTABLE int64_t mass(float weight) { return static_cast<int64_t>(weight * 0x1p36F); }

// A token is kept while those that rank above it hold less than this.
ZD_PORTABLE int64_t top_p_mass(const Filter& filter, int64_t total) {
  return std::max<int64_t>(1, static_cast<int64_t>(filter.top_p * static_cast<double>(total)));
}

// Inverse-CDF sampling goes first by block and then within it. Rounding can leave the target past
// the last weight, which is then the one drawn.
struct DrawnBlock {
  Range tokens;
  double target = 0;  // counted from the block's start
};

// `sum(range)` is the row sum of the weights.
template <class Sum>
ZD_PORTABLE DrawnBlock draw_block(int64_t count, double uniform, const Sum& sum) {
  double target = uniform * sum(Range{0, count});
  Range found;
  for (int64_t block = 0; block * kRowBlock < count && target >= 0; ++block) {
    const double held = sum(piece(block, kRowBlock, count));
    if (held > 0) found = piece(block, kRowBlock, count);
    if (target < held) break;
    target -= held;
  }
  return {found, target};
}

// `weights` are the block's own.
ZD_PORTABLE int32_t draw_within(DrawnBlock block, const float* weights) {
  int64_t token = 0;
  for (int64_t i = 0; i < block.tokens.size() && block.target >= 0; ++i) {
    if (weights[i] > 0) token = block.tokens.begin + i;
    block.target -= weights[i];
  }
  return static_cast<int32_t>(token);
}

template <class Sum>
int32_t draw(const float* weights, int64_t count, double uniform, const Sum& sum) {
  const DrawnBlock block = draw_block(count, uniform, sum);
  return draw_within(block, weights + block.tokens.begin);
}

// With z the tempered logits and e = exp(z - maximum):
struct SoftmaxSums {
  float maximum = 0;
  double all = 0;       // sum of e
  double weighted = 0;  // sum of e * (z - maximum)
  double kept = 0;      // sum of e over the kept tokens
  uint64_t last_kept = 0;
};

ZD_PORTABLE TokenScore token_score(int32_t token, float z, const SoftmaxSums& sums) {
  const double log_sum = math::log(sums.all);
  const double shifted = double{z} - sums.maximum;
  return {.token = token,
          .logprob = static_cast<float>(shifted - math::log(sums.kept)),
          .full_logprob = static_cast<float>(shifted - log_sum),
          .entropy = static_cast<float>(log_sum - sums.weighted / sums.all),
          .maximum = sums.maximum,
          .log_sum = static_cast<float>(log_sum),
          .inverse_sum = inverse(sums.all),
          .inverse_kept_sum = inverse(sums.kept),
          .last_kept = sums.last_kept};
}

// The gradient of logit j is e * (kept ? kept : 0 + all + slope * (z - maximum)), plus `target`
// at the scored token.
struct LogitTerms {
  float kept;
  float all;
  float slope;
  float target;
};

ZD_PORTABLE LogitTerms logit_terms(const Filter& filter, const TokenScore& score,
                                   const ScoreGradient& gradient) {
  const float logprob = gradient.logprob / filter.temperature;
  const float full = gradient.full_logprob / filter.temperature;
  const float entropy = gradient.entropy / filter.temperature;
  return {.kept = -logprob * score.inverse_kept_sum,
          .all = -std::fma(entropy, score.entropy - score.log_sum, full) * score.inverse_sum,
          .slope = -entropy * score.inverse_sum,
          .target = logprob + full};
}

// Before `target` is added. `kept` says whether the filter keeps this token.
ZD_PORTABLE float logit_gradient(const LogitTerms& terms, float shifted, bool kept) {
  const float weight = math::exp(shifted);
  const float factor = std::fma(terms.slope, shifted, terms.all) + (kept ? terms.kept : 0.0F);
  return weight > 0 ? weight * factor : 0.0F;
}

// --- Optimizer ---

struct AdamState {
  float weight;
  float first_moment;
  float second_moment;
};

ZD_PORTABLE AdamState adamw(const AdamStep& step, float decay, AdamState old, float gradient) {
  const float g = gradient * step.gradient_scale;
  const float m = std::fma(step.first_rate, g - old.first_moment, old.first_moment);
  const float v = std::fma(step.second_rate, g * g, step.second_keep * old.second_moment);
  const float direction = m / std::fma(std::sqrt(v), step.root_scale, step.epsilon);
  // Decay and step are summed first, so the weight is rounded once.
  return {old.weight - std::fma(step.step_size, direction, decay * old.weight), m, v};
}

ZD_PORTABLE float squared_change(float old_weight, AdamState next) {
  const float change = next.weight - old_weight;
  // An infinite second moment would hide behind a change of 0.
  return std::fma(next.second_moment, 0.0F, change * change);
}

// --- Experts ---

// Writes the K best experts, best first. The lowest index wins a tie.
ZD_PORTABLE void choose_experts(const float* logits, const float* bias, int64_t experts,
                                std::span<int32_t> chosen) {
  const auto value = [&](int64_t e) { return bias != nullptr ? logits[e] + bias[e] : logits[e]; };
  const int64_t count = std::ssize(chosen);
  for (int64_t e = 0; e < experts; ++e) {
    int64_t slot = std::min(e, count);
    for (; slot > 0 && value(e) > value(chosen[slot - 1]); --slot) {
      if (slot < count) chosen[slot] = chosen[slot - 1];
    }
    if (slot < count) chosen[slot] = static_cast<int32_t>(e);
  }
}

// Sets the ranking of the experts outside the best groups to -infinity. The lowest index wins a
// tie.
ZD_PORTABLE void keep_best_groups(float* ranking, int64_t experts, ExpertGroups groups) {
  if (groups.kept == groups.count) return;
  const int64_t size = experts / groups.count;
  const auto merit = [&](int64_t group) {
    float first = -math::kInfinity;
    float second = first;
    for (int64_t e = group * size; e < (group + 1) * size; ++e) {
      if (ranking[e] > second) second = ranking[e] > first ? first : ranking[e];
      if (ranking[e] > first) first = ranking[e];
    }
    return first + second;
  };
  uint64_t kept = 0;
  for (int64_t round = 0; round < groups.kept; ++round) {
    uint64_t best = 0;
    for (int64_t group = 0; group < groups.count; ++group) {
      if ((kept >> group & 1) == 0) best = std::max(best, rank(merit(group), group));
    }
    kept |= uint64_t{1} << id_of(best);
  }
  for (int64_t e = 0; e < experts; ++e) {
    if ((kept >> (e / size) & 1) == 0) ranking[e] = -math::kInfinity;
  }
}

// One token's router scores, before they are normalised.
class RouterRow {
 public:
  RouterRow(const Routing& routing, int64_t token)
      : routing_(routing),
        logits_(routing.logits.row(token)),
        chosen_(routing.experts.subspan(token * routing.weights.cols(), routing.weights.cols())) {
    const Range all{0, routing.logits.cols()};
    const Range slots{0, std::ssize(chosen_)};
    if (!sigmoid()) maximum_ = row_max(all, [&](int64_t e) { return logits_[e]; });
    sum_ = routing.scores == RouterScores::kSoftmax
               ? row_sum(all, [&](int64_t e) { return score(e); })
               : row_sum(slots, [&](int64_t k) { return score(chosen_[k]); });
    if (sigmoid()) sum_ = normalised() ? sum_ + routing.epsilon : 1;
  }

  void write_weights(float* weights, Precision precision) const {
    for (size_t k = 0; k < chosen_.size(); ++k) {
      weights[k] = rounded(routing_.mass * share(chosen_[k]), precision);
    }
  }

  void write_gradient(const float* dweights, float* dlogits) const {
    const auto mean = static_cast<float>(row_sum(
        {0, std::ssize(chosen_)}, [&](int64_t k) { return dweights[k] * share(chosen_[k]); }));
    const auto through = [&](int64_t e, float dweight) {
      const float slope = sigmoid() ? share(e) * (1.0F - score(e)) : share(e);
      return routing_.mass * (slope * (normalised() ? dweight - mean : dweight));
    };
    for (int64_t e = 0; e < routing_.logits.cols(); ++e) {
      dlogits[e] = routing_.scores == RouterScores::kSoftmax ? through(e, 0.0F) : 0.0F;
    }
    for (size_t k = 0; k < chosen_.size(); ++k) {
      dlogits[chosen_[k]] = through(chosen_[k], dweights[k]);
    }
  }

 private:
  bool sigmoid() const { return is_sigmoid(routing_.scores); }
  bool normalised() const { return routing_.scores != RouterScores::kSigmoid; }
  float score(int64_t e) const {
    return sigmoid() ? math::sigmoid(logits_[e]) : math::exp(logits_[e] - maximum_);
  }
  float share(int64_t e) const { return static_cast<float>(score(e) / sum_); }

  const Routing& routing_;
  const float* logits_;
  std::span<const int32_t> chosen_;
  float maximum_ = 0;
  double sum_ = 0;
};

inline void route(const Routing& routing, int64_t token, Precision precision) {
  const int64_t count = routing.weights.cols();
  choose_experts(routing.ranks_by().row(token), routing.bias.data(), routing.logits.cols(),
                 routing.experts.subspan(token * count, count));
  RouterRow(routing, token).write_weights(routing.weights.row(token), precision);
}

inline float softmax_mean(const float* logits, const float* values, int64_t count, float* dlogits) {
  const Range all{0, count};
  const float maximum = row_max(all, [&](int64_t e) { return logits[e]; });
  const auto weight = [&](int64_t e) { return math::exp(logits[e] - maximum); };
  const float scale = inverse(row_sum(all, weight));
  const auto mean =
      static_cast<float>(row_sum(all, [&](int64_t e) { return weight(e) * scale * values[e]; }));
  for (int64_t e = 0; e < count; ++e) dlogits[e] = weight(e) * scale * (values[e] - mean);
  return mean;
}

}  // namespace zerodrift::scalar
