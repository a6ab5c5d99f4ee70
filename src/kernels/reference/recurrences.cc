#include <vector>

#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

using HeadState = std::vector<float>;  // [key_dim, value_dim]

// The sum over [0, count) of a(i) * b(i), as one chain.
template <class A, class B>
float one_chain(int64_t count, const A& a, const B& b) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum = std::fma(a(i), b(i), sum);
  return sum;
}

// One head of one row of the delta rule.
class DeltaStep {
 public:
  DeltaStep(const DeltaRule& rule, int64_t row, int64_t head)
      : rule_(rule),
        row_(row),
        head_(head),
        keys_(rule.key_dim()),
        values_(rule.value_dim()),
        beta_(*of(rule.beta)),
        decay_(*of(rule.decay)) {}

  HeadState advance(HeadState state) const {
    const std::vector<float> error = errors(state);
    for_elements([&](int64_t i, int64_t j, int64_t at) {
      state[at] = std::fma(of(rule_.k)[i], beta_ * error[j], decay_ * state[at]);
    });
    return state;
  }

  void write_output(const HeadState& after, const Tensor& y, Precision precision) const {
    for (int64_t j = 0; j < values_; ++j) {
      of(y)[j] = scalar::rounded(column_times(after, j, of(rule_.q)), precision);
    }
  }

  // Turns `d` from the gradient that later rows give `after` into that of `before`.
  void go_back(const HeadState& before, const HeadState& after, HeadState& d,
               const DeltaRuleGradients& grads) const {
    const float* k = of(rule_.k);
    const float* dy = of(grads.dy);
    float* dv = of(grads.dv);
    const std::vector<float> error = errors(before);
    for_elements(
        [&](int64_t i, int64_t j, int64_t at) { d[at] = std::fma(of(rule_.q)[i], dy[j], d[at]); });

    std::vector<float> written(values_);
    std::vector<float> dwritten(values_);
    for (int64_t j = 0; j < values_; ++j) {
      written[j] = beta_ * error[j];
      dwritten[j] = column_times(d, j, k);
      dv[j] = beta_ * dwritten[j];
    }
    *of(grads.dbeta) = static_cast<float>(
        scalar::row_sum({0, values_}, [&](int64_t j) { return dwritten[j] * error[j]; }));
    for (int64_t i = 0; i < keys_; ++i) {
      of(grads.dq)[i] = row_times(after, i, dy);
      of(grads.dk)[i] =
          std::fma(-decay_, row_times(before, i, dv), row_times(d, i, written.data()));
    }

    for_elements([&](int64_t i, int64_t j, int64_t at) { d[at] = std::fma(-k[i], dv[j], d[at]); });
    *of(grads.ddecay) = static_cast<float>(scalar::row_sum(
        {0, keys_}, [&](int64_t i) { return row_times(before, i, &d[i * values_]); }));
    for (float& element : d) element *= decay_;
  }

 private:
  float* of(const Tensor& tensor) const {
    return tensor.row(row_) + head_ * (tensor.cols() / rule_.heads());
  }

  template <class Visit>
  void for_elements(const Visit& visit) const {
    for (int64_t i = 0; i < keys_; ++i) {
      for (int64_t j = 0; j < values_; ++j) visit(i, j, i * values_ + j);
    }
  }

  float column_times(const HeadState& state, int64_t j, const float* x) const {
    return one_chain(
        keys_, [&](int64_t i) { return x[i]; }, [&](int64_t i) { return state[i * values_ + j]; });
  }
  float row_times(const HeadState& state, int64_t i, const float* x) const {
    return one_chain(
        values_, [&](int64_t j) { return x[j]; },
        [&](int64_t j) { return state[i * values_ + j]; });
  }

  std::vector<float> errors(const HeadState& before) const {
    std::vector<float> error(values_);
    for (int64_t j = 0; j < values_; ++j) {
      error[j] = std::fma(-decay_, column_times(before, j, of(rule_.k)), of(rule_.v)[j]);
    }
    return error;
  }

  const DeltaRule& rule_;
  int64_t row_;
  int64_t head_;
  int64_t keys_;
  int64_t values_;
  float beta_;
  float decay_;
};

std::span<float> head_of(const DeltaRule& rule, const Tensor& state, int64_t head) {
  const int64_t size = rule.key_dim() * rule.value_dim();
  return {state.data() + head * size, static_cast<size_t>(size)};
}

HeadState copy_of(std::span<const float> state) { return {state.begin(), state.end()}; }

}  // namespace

void ReferenceDevice::convolve(const Convolution& convolution, const Tensor& y,
                               Precision precision) {
  for (const Scan& scan : convolution.scans) {
    for (int64_t c = 0; c < y.cols(); ++c) {
      for (int64_t t = 0; t < scan.rows.size(); ++t) {
        const float sum = one_chain(
            convolution.weight.rows(), [&](int64_t j) { return convolution.weight.row(j)[c]; },
            [&](int64_t j) { return convolution.input(scan, t + j)[c]; });
        y.row(scan.rows.begin + t)[c] = scalar::rounded(sum, precision);
      }
      for (int64_t m = 0; scan.after && m < convolution.history(); ++m) {
        scan.after.data()[m * y.cols() + c] = convolution.input(scan, scan.rows.size() + m)[c];
      }
    }
  }
}

// An input's gradient is one chain over the outputs that saw it, last first.
void ReferenceDevice::convolve_backward(const Convolution& convolution, const Tensor& dy,
                                        const Tensor& dx, const Tensor& weight_terms) {
  const int64_t history = convolution.history();
  const int64_t cols = dy.cols();
  for (const Scan& scan : convolution.scans) {
    const int64_t rows = scan.rows.size();
    for (int64_t c = 0; c < cols; ++c) {
      std::vector<float> dinput(history + rows);
      for (int64_t m = 0; m < history; ++m) dinput[rows + m] = scan.gradient.data()[m * cols + c];
      for (int64_t t = rows - 1; t >= 0; --t) {
        const int64_t row = scan.rows.begin + t;
        for (int64_t j = 0; j <= history; ++j) {
          dinput[t + j] = std::fma(convolution.weight.row(j)[c], dy.row(row)[c], dinput[t + j]);
          if (!weight_terms) continue;
          weight_terms.row(row)[j * cols + c] = dy.row(row)[c] * convolution.input(scan, t + j)[c];
        }
        dx.row(row)[c] = dinput[history + t];
      }
      for (int64_t m = 0; m < history; ++m) scan.gradient.data()[m * cols + c] = dinput[m];
    }
  }
}

void ReferenceDevice::decay(const Decay& decay, const Tensor& y) {
  for (int64_t i = 0; i < y.size(); ++i) y.data()[i] = scalar::decay(decay, i).value;
}

void ReferenceDevice::decay_backward(const Decay& decay, const Tensor& dy, const Tensor& dx,
                                     const Tensor& rate_terms) {
  for (int64_t i = 0; i < dy.size(); ++i) {
    const scalar::DecayTerms terms = scalar::decay(decay, i);
    dx.data()[i] = dy.data()[i] * terms.by_x;
    rate_terms.data()[i] = dy.data()[i] * terms.by_log_rate;
  }
}

void ReferenceDevice::delta_rule(const DeltaRule& rule, const Tensor& y, Precision precision) {
  for (const Scan& scan : rule.scans) {
    for (int64_t head = 0; head < rule.heads(); ++head) {
      HeadState state = copy_of(head_of(rule, scan.before, head));
      for (int64_t row = scan.rows.begin; row < scan.rows.end; ++row) {
        const DeltaStep step(rule, row, head);
        state = step.advance(std::move(state));
        step.write_output(state, y, precision);
      }
      if (scan.after) std::ranges::copy(state, head_of(rule, scan.after, head).begin());
    }
  }
}

void ReferenceDevice::delta_rule_backward(const DeltaRule& rule, const DeltaRuleGradients& grads) {
  for (const Scan& scan : rule.scans) {
    for (int64_t head = 0; head < rule.heads(); ++head) {
      const auto step = [&](int64_t t) { return DeltaStep(rule, scan.rows.begin + t, head); };
      // The state that each interval of rows starts from.
      std::vector<HeadState> starts;
      HeadState state = copy_of(head_of(rule, scan.before, head));
      for (int64_t t = 0; t < scan.rows.size(); ++t) {
        if (t % DeltaRule::kInterval == 0) starts.push_back(state);
        state = step(t).advance(std::move(state));
      }
      HeadState d = copy_of(head_of(rule, scan.gradient, head));
      for (int64_t n = std::ssize(starts) - 1; n >= 0; --n) {
        const Range part = piece(n, DeltaRule::kInterval, scan.rows.size());
        std::vector<HeadState> states = {starts[n]};
        for (int64_t t = part.begin; t < part.end; ++t)
          states.push_back(step(t).advance(states.back()));
        for (int64_t t = part.size() - 1; t >= 0; --t) {
          step(part.begin + t).go_back(states[t], states[t + 1], d, grads);
        }
      }
      std::ranges::copy(d, head_of(rule, scan.gradient, head).begin());
    }
  }
}

}  // namespace zerodrift
