#include "model/projections.h"

#include <utility>

namespace zerodrift {

Projections::Projections(const Scope& scope, const std::vector<Output>& outputs, int64_t inputs,
                         bool bias) {
  for (const auto& [name, width] : outputs) {
    linears_.push_back(scope.linear(name, width, inputs, bias));
  }
  Adapters* adapters = scope.adapters();
  if (adapters == nullptr) return;
  const AdapterSpec& spec = adapters->spec();
  scale_ = spec.scale();
  if (scope.expert_count() == 0) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string module = scope.module(outputs[i].name);
      if (adapters->wants(module)) adapt(scope, module, spec.rank, i, {&outputs[i], 1}, inputs);
    }
    return;
  }
  const bool fused = outputs.size() > 1;
  const std::string module = scope.module(fused ? "gate_up_proj" : outputs.front().name);
  std::vector<std::string> parts;
  for (const Output& output : outputs) parts.push_back(scope.module(output.name));
  if (adapters->wants(module, parts)) {
    adapt(scope, module, spec.rank * (fused ? spec.fused_multiple : 1), 0, outputs, inputs);
  }
}

void Projections::adapt(const Scope& scope, const std::string& module, int64_t rank, size_t first,
                        std::span<const Output> outputs, int64_t inputs) {
  Adapter adapter{.module = module,
                  .experts = scope.expert_count(),
                  .a = scope.declare({.name = outputs.front().name + ".lora_A.weight",
                                      .rows = rank,
                                      .cols = inputs,
                                      .adapter = true})};
  Branch branch{first};
  for (const auto& [name, width] : outputs) {
    adapter.weights.push_back(linears_[first + branch.b.size()].weight);
    adapter.b.push_back(scope.declare({.name = name + ".lora_B.weight",
                                       .rows = width,
                                       .cols = rank,
                                       .starts_at_zero = true,
                                       .adapter = true}));
    branch.b.push_back({adapter.b.back()});
  }
  linears_.push_back({adapter.a});
  branches_.push_back(std::move(branch));
  scope.adapters()->add(std::move(adapter));
}

std::vector<Var> Projections::operator()(const Pass& pass, const Var& x) const {
  std::vector<Var> y = linear(pass, x, linears_, pass.precision);
  const size_t outputs = y.size() - branches_.size();
  for (size_t i = 0; i < branches_.size(); ++i) {
    // Scaling the narrow A x spares a pass over the wide gradient on the way back.
    const Var narrow = scale(pass, y[outputs + i], scale_);
    const auto& [first, b] = branches_[i];
    add_linear(pass, narrow, b, std::span(y).subspan(first, b.size()));
  }
  y.resize(outputs);
  return y;
}

}  // namespace zerodrift
