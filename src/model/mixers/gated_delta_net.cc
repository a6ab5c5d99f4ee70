#include "model/mixers/gated_delta_net.h"

#include <array>
#include <cmath>
#include <utility>

#include "ops/heads.h"

namespace zerodrift {
namespace {

// The parts of a state.
constexpr size_t kMatrices = 0;
constexpr size_t kWindow = 1;

constexpr double kUnitEpsilon = 1e-6;

int64_t key_width(const GatedDeltaNetSpec& spec) { return spec.key_heads * spec.key_dim; }
int64_t value_width(const GatedDeltaNetSpec& spec) { return spec.value_heads * spec.value_dim; }
int64_t channels(const GatedDeltaNetSpec& spec) { return 2 * key_width(spec) + value_width(spec); }

std::vector<Projections::Output> input_projections(const GatedDeltaNetSpec& spec) {
  if (spec.packed) {
    return {{"in_proj_qkvz", channels(spec) + value_width(spec)},
            {"in_proj_ba", 2 * spec.value_heads}};
  }
  return {{"in_proj_qkv", channels(spec)},
          {"in_proj_z", value_width(spec)},
          {"in_proj_b", spec.value_heads},
          {"in_proj_a", spec.value_heads}};
}

// length * x / sqrt(sum of x^2 + epsilon), as an RMS norm.
RmsNorm to_length(double length, int64_t width) {
  const auto count = static_cast<double>(width);
  return {.width = width,
          .epsilon = static_cast<float>(kUnitEpsilon / count),
          .fixed_gain = static_cast<float>(length / std::sqrt(count))};
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(const Scope& scope, const ModelSpec& model,
                             const GatedDeltaNetSpec& spec)
    : spec_(spec),
      layout_({spec.key_dim * value_width(spec), (spec.taps - 1) * channels(spec)}),
      inputs_(scope, input_projections(spec), model.hidden, false),
      convolution_(scope.declare({.name = "conv1d.weight",
                                  .cols = spec.taps * channels(spec),
                                  .role = Role::kVector,
                                  .taps = spec.taps})),
      log_rate_(scope.declare({"A_log", 1, spec.value_heads, Role::kVector})),
      decay_bias_(scope.declare({"dt_bias", 1, spec.value_heads, Role::kBias})),
      norm_(scope.norm("norm", spec.value_dim, model.norm_epsilon)),
      output_(scope, {{"out_proj", model.hidden}}, value_width(spec), false) {}

GatedDeltaNet::Inputs GatedDeltaNet::project(const Pass& pass, const Var& x) const {
  const std::vector<Var> y = inputs_(pass, x);
  if (!spec_.packed) return {y[0], y[1], y[2], y[3]};
  const int64_t group = spec_.value_heads / spec_.key_heads;
  const int64_t values = group * spec_.value_dim;
  const std::vector<Var> qkvz =
      split_heads(pass, y[0], {spec_.key_dim, spec_.key_dim, values, values});
  const std::vector<Var> ba = split_heads(pass, y[1], {group, group});
  return {join_heads(pass, {qkvz[0], qkvz[1], qkvz[2]}, 1), qkvz[3], ba[0], ba[1]};
}

Var GatedDeltaNet::recur(const Pass& pass, Inputs& inputs, const MixerContext& context) const {
  auto& states = dynamic_cast<RecurrentStates&>(context.state);
  inputs.qkv = convolve(pass, inputs.qkv, convolution_, states.locate(context.rows, kWindow));
  inputs.qkv = silu(pass, inputs.qkv);
  std::vector<Var> qkv = split_heads(pass, std::exchange(inputs.qkv, {}),
                                     {key_width(spec_), key_width(spec_), value_width(spec_)});
  const std::array lengths = {1 / std::sqrt(static_cast<double>(spec_.key_dim)), 1.0};
  for (size_t i = 0; i < lengths.size(); ++i) {
    const Var unit = rms_norm(pass, qkv[i], to_length(lengths[i], spec_.key_dim));
    qkv[i] = repeat_heads(pass, unit, spec_.key_heads, spec_.value_heads / spec_.key_heads);
  }
  return delta_rule(
      pass,
      {qkv[0], qkv[1], qkv[2], gated_activation(pass, {Activation::kSigmoid}, inputs.beta),
       decay(pass, inputs.decay, log_rate_, decay_bias_)},
      states.locate(context.rows, kMatrices));
}

Var GatedDeltaNet::forward(const Pass& pass, const Var& x, const MixerContext& context) const {
  Inputs inputs = project(pass, x);
  const Var y = rms_norm(pass, recur(pass, inputs, context), norm_);
  return output_(pass, gated_activation(pass, {Activation::kSilu}, inputs.output_gate, y)).front();
}

void GatedDeltaNet::update_state(const Pass& pass, const Var& x,
                                 const MixerContext& context) const {
  Inputs inputs = project(pass, x);
  recur(pass, inputs, context);
}

std::unique_ptr<SequenceCache> GatedDeltaNet::make_cache(Device& device, Precision /*precision*/,
                                                         const CacheCapacity& capacity) const {
  return std::make_unique<StatePool>(device, layout_, capacity.sequences);
}

int64_t GatedDeltaNet::cache_bytes(Precision /*precision*/, const CacheCapacity& capacity) const {
  return capacity.sequences * layout_.bytes();
}

std::unique_ptr<MixerState> GatedDeltaNet::make_training_state(
    Device& device, Precision /*precision*/, std::span<const BatchSequence> sequences) const {
  return std::make_unique<BatchStates>(device, layout_, sequences);
}

TrainingBytes GatedDeltaNet::training_bytes(Precision /*precision*/,
                                            const BatchShape& shape) const {
  return BatchStates::bytes(layout_, shape);
}

}  // namespace zerodrift
