#include "ops/recurrences.h"

#include <array>
#include <ranges>

namespace zerodrift {
namespace {

std::vector<Scan> scans_of(const std::vector<ScanRows::Entry>& wave) {
  std::vector<Scan> scans;
  scans.reserve(wave.size());
  for (const ScanRows::Entry& entry : wave) scans.push_back(entry.scan);
  return scans;
}

// Calls kernel(scans) on each wave, last first. Where several scans start from one state, their
// gradients add up in it last first too, however they fall into passes.
template <class Kernel>
void go_back(const Pass& pass, const ScanRows& rows, const Kernel& kernel) {
  for (const auto& wave : std::views::reverse(rows.waves)) {
    std::vector<Scan> scans = scans_of(wave);
    for (size_t i = 0; i < wave.size(); ++i) {
      const GradientSlot& later = wave[i].dafter;
      scans[i].gradient =
          later && *later ? Pass::take(later) : pass.device.zeros(1, scans[i].before.size());
    }
    kernel(scans);
    for (size_t i = wave.size(); i-- > 0;) {
      if (wave[i].dbefore) pass.add_gradient(wave[i].dbefore, std::move(scans[i].gradient));
    }
  }
}

}  // namespace

Var convolve(const Pass& pass, const Var& x, ParameterId weight, ScanRows rows) {
  const Tensor taps = pass.weights[weight].vector.reshaped(x.value.cols());
  Var y = pass.track(pass.device.empty_like(x.value));
  for (const auto& wave : rows.waves) {
    pass.device.convolve({x.value, taps, scans_of(wave)}, y.value, pass.precision);
  }
  if (pass.tape == nullptr) return y;
  pass.on_backward(y, [weight, rows = std::move(rows), saved_x = pass.save(x), slot = x.gradient](
                          const Pass& p, const Tensor& dy) {
    const Tensor& all_taps = p.weights[weight].vector;
    const Tensor input = saved_x();
    const Tensor terms =
        p.gradients->trains(weight) ? p.device.empty(dy.rows(), all_taps.size()) : Tensor();
    Tensor dx = p.device.empty_like(dy);
    go_back(p, rows, [&](std::span<const Scan> scans) {
      p.device.convolve_backward({input, all_taps.reshaped(dy.cols()), scans}, dy, dx, terms);
    });
    if (terms) p.add_column_sums(weight, terms);
    p.add_gradient(slot, std::move(dx));
  });
  return y;
}

Var decay(const Pass& pass, const Var& x, ParameterId log_rate, ParameterId bias) {
  const auto arguments = [log_rate, bias](const Pass& p, const Tensor& input) {
    return Decay{input, p.weights[log_rate].vector, p.weights[bias].vector};
  };
  Var y = pass.track(pass.device.empty_like(x.value), Precision::kFloat32);
  pass.device.decay(arguments(pass, x.value), y.value);
  if (pass.tape == nullptr) return y;
  pass.on_backward(y, [arguments, log_rate, bias, saved_x = pass.save(x), slot = x.gradient](
                          const Pass& p, const Tensor& dy) {
    Tensor dx = p.device.empty_like(dy);
    const Tensor rate_terms = p.device.empty_like(dy);
    p.device.decay_backward(arguments(p, saved_x()), dy, dx, rate_terms);
    p.add_column_sums(log_rate, rate_terms);
    p.add_column_sums(bias, dx);
    p.add_gradient(slot, std::move(dx));
  });
  return y;
}

Var delta_rule(const Pass& pass, const DeltaInputs& inputs, ScanRows rows) {
  const auto& [q, k, v, beta, decay] = inputs;
  Var y = pass.track(pass.device.empty_like(v.value));
  for (const auto& wave : rows.waves) {
    pass.device.delta_rule({q.value, k.value, v.value, beta.value, decay.value, scans_of(wave)},
                           y.value, pass.precision);
  }
  if (pass.tape == nullptr) return y;
  const std::array saved = {pass.save(q), pass.save(k), pass.save(v), pass.save(beta),
                            pass.save(decay)};
  const std::array slots = {q.gradient, k.gradient, v.gradient, beta.gradient, decay.gradient};
  pass.on_backward(y, [saved, slots, rows = std::move(rows)](const Pass& p, const Tensor& dy) {
    Device& device = p.device;
    DeltaRule rule{saved[0](), saved[1](), saved[2](), saved[3](), saved[4]()};
    const DeltaRuleGradients grads{
        .dy = dy,
        .dq = device.empty_like(rule.q),
        .dk = device.empty_like(rule.k),
        .dv = device.empty_like(rule.v),
        .dbeta = device.empty_like(rule.beta),
        .ddecay = device.empty_like(rule.decay),
        .kept = device.empty(dy.rows() / DeltaRule::kInterval, rule.key_dim() * dy.cols()),
        .errors = device.empty_like(rule.v),
        .decay_terms = device.empty_like(rule.k)};
    go_back(p, rows, [&](std::span<const Scan> scans) {
      rule.scans = scans;
      device.delta_rule_backward(rule, grads);
    });
    const std::array results = {grads.dq, grads.dk, grads.dv, grads.dbeta, grads.ddecay};
    for (size_t i = 0; i < slots.size(); ++i) p.add_gradient(slots[i], results[i]);
  });
  return y;
}

}  // namespace zerodrift
