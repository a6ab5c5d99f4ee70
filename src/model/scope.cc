#include "model/scope.h"

namespace zerodrift {
namespace {

constexpr int64_t kMostParameters = 1'000'000;

}  // namespace

Scope Scope::in(const std::string& name) const {
  Scope inner = *this;
  inner.prefix_ += name + ".";
  return inner;
}

Scope Scope::layer(int64_t index) const {
  Scope inner = in(fmt::format("layers.{}", index));
  inner.layer_ = index;
  return inner;
}

Scope Scope::experts(int64_t count) const {
  Scope inner = in("experts");
  inner.experts_ = count;
  return inner;
}

ParameterId Scope::declare(Parameter parameter) const {
  const auto id = static_cast<ParameterId>(parameters_->size());
  if (id + experts_ >= kMostParameters) {
    fail("the config describes more than {} tensors", kMostParameters);
  }
  if (parameter.rows > (int64_t{1} << 40) / parameter.cols) {
    fail("the config gives {}{} more than 2^40 elements", prefix_, parameter.name);
  }
  const std::string name = parameter.name;
  parameter.layer = layer_;
  parameter.experts = experts_;
  parameter.name = prefix_ + name;
  if (experts_ == 0) parameters_->push_back(parameter);
  for (parameter.expert = 0; parameter.expert < experts_; ++parameter.expert) {
    parameter.name = fmt::format("{}{}.{}", prefix_, parameter.expert, name);
    parameters_->push_back(parameter);
  }
  return id;
}

Linear Scope::linear(const std::string& name, int64_t outputs, int64_t inputs, bool bias) const {
  Linear linear{declare({name + ".weight", outputs, inputs})};
  if (bias) linear.bias = declare({name + ".bias", 1, outputs, Role::kBias});
  return linear;
}

std::string Scope::module(const std::string& name) const {
  return experts_ == 0 ? prefix_ + name : adapters_->experts_module(layer_) + "." + name;
}

RmsNorm Scope::norm(const std::string& name, int64_t width, float epsilon, bool from_one) const {
  const Parameter gain{
      .name = name + ".weight", .cols = width, .role = Role::kGain, .starts_at_zero = from_one};
  return {declare(gain), width, epsilon, from_one};
}

}  // namespace zerodrift
