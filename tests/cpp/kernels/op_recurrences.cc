// Kernels that carry a state from row to row.
#include <cmath>

#include "kernels/op_cases.h"

namespace zerodrift::test::ops {
namespace {

// Scans shorter and longer than a window or an interval, after a row that belongs to none. Their
// next states go in place, elsewhere or nowhere.
std::vector<Scan> draw_scans(Trial& t, int64_t state_size) {
  std::vector<Scan> scans;
  int64_t row = 1;
  for (int64_t count = t.dice.between(1, 3); count > 0; --count) {
    const int64_t length = t.dice.pick({1, 2, 3, 5, 32, 33, 70});
    const Tensor before = t.input(1, state_size);
    scans.push_back({{row, row + length},
                     before,
                     t.dice.pick({before, t.poisoned_like(before), Tensor()}),
                     t.input(1, state_size)});
    row += length;
  }
  return scans;
}

void keep_states(Trial& t, const std::vector<Scan>& scans) {
  for (const Scan& scan : scans) {
    t.keep("before", scan.before);
    t.keep("after", scan.after);
    t.keep("state's gradient", scan.gradient);
  }
}

// Its first row must stay as it is.
Tensor output(Trial& t, int64_t rows, int64_t cols) {
  std::vector<float> values(rows * cols, kPoison);
  std::fill_n(values.begin(), cols, 7.0F);
  return t.tensor(values, cols);
}

Tensor shares(Trial& t, int64_t rows, int64_t cols) {
  std::vector<float> values(rows * cols);
  for (float& value : values)
    value = t.dice.pick({0.0F, 1.0F, 0.999F, 0.9F, 0.9F, 0.3F, 0.3F, 0.71F});
  return t.tensor(values, cols);
}

}  // namespace

void convolve(Trial& t) {
  const int64_t cols = t.cycle({1, 7, 16, 67, 256, 531});
  const int64_t taps = t.dice.pick<int64_t>({2, 4, 4, Convolution::kMostTaps});
  const std::vector<Scan> scans = draw_scans(t, (taps - 1) * cols);
  const int64_t rows = scans.back().rows.end;
  const Convolution convolution{t.input(rows, cols), t.input(taps, cols), scans};
  const Tensor y = output(t, rows, cols);
  const Tensor dx = output(t, rows, cols);
  const Tensor terms = t.variant % 4 == 0 ? Tensor() : output(t, rows, taps * cols);
  t.device.convolve_backward(convolution, t.input(rows, cols), dx, terms);
  t.device.convolve(convolution, y, t.precision());
  t.keep("y", y);
  t.keep("dx", dx);
  t.keep("weight terms", terms);
  keep_states(t, scans);
}

void decay(Trial& t) {
  const int64_t heads = t.cycle({1, 3, 16, 33});
  const int64_t rows = t.dice.pick({1, 9, 70});
  const Decay decay{t.input(rows, heads, t.variant % 2 == 0 ? 2 : 60), t.input(1, heads, 2),
                    t.input(1, heads)};
  const Tensor y = t.poisoned(rows, heads);
  const Tensor dx = t.poisoned(rows, heads);
  const Tensor rate_terms = t.poisoned(rows, heads);
  t.device.decay(decay, y);
  t.device.decay_backward(decay, t.input(rows, heads), dx, rate_terms);
  t.keep("y", y);
  t.keep("dx", dx);
  t.keep("rate terms", rate_terms);
}

void delta_rule(Trial& t) {
  using Shape = std::pair<int64_t, int64_t>;
  const auto [keys, values] = t.cycle<Shape>({{1, 1},
                                              {5, 7},
                                              {16, 32},
                                              {19, 41},
                                              {37, 9},
                                              {DeltaRule::kWidestHead, 3},
                                              {2, DeltaRule::kWidestHead}});
  const int64_t heads = t.dice.between(1, 3);
  const std::vector<Scan> scans = draw_scans(t, heads * keys * values);
  const int64_t rows = scans.back().rows.end;
  // Keys of about unit length keep the state from growing.
  const double unit = 0.8 / std::sqrt(static_cast<double>(keys));
  const DeltaRule rule{t.input(rows, heads * keys),   t.input(rows, heads * keys, unit),
                       t.input(rows, heads * values), shares(t, rows, heads),
                       shares(t, rows, heads),        scans};
  const auto like = [&](const Tensor& input) { return output(t, rows, input.cols()); };
  const DeltaRuleGradients grads{t.input(rows, heads * values),
                                 like(rule.q),
                                 like(rule.k),
                                 like(rule.v),
                                 like(rule.beta),
                                 like(rule.decay),
                                 t.poisoned(rows / DeltaRule::kInterval, heads * keys * values),
                                 like(rule.v),
                                 like(rule.k)};
  const Tensor y = like(rule.v);
  t.device.delta_rule_backward(rule, grads);
  t.device.delta_rule(rule, y, t.precision());
  t.keep("y", y);
  t.keep("dq", grads.dq);
  t.keep("dk", grads.dk);
  t.keep("dv", grads.dv);
  t.keep("dbeta", grads.dbeta);
  t.keep("ddecay", grads.ddecay);
  keep_states(t, scans);
}

}  // namespace zerodrift::test::ops
