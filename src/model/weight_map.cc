#include "model/weight_map.h"

#include <algorithm>

namespace zerodrift {
namespace {

constexpr std::string_view kDecoder = "model.";

std::string spelled(const std::string& pattern, const Parameter& parameter) {
  if (parameter.layer < 0) return pattern;
  return fmt::format("model.layers.{}.", parameter.layer) +
         fmt::format(fmt::runtime(pattern), parameter.expert);
}

const WeightRule* rule_for(const WeightMap& map, const Parameter& parameter) {
  for (const WeightRule& rule : map.rules) {
    if (parameter.name == spelled(rule.parameter, parameter)) return &rule;
  }
  return nullptr;
}

}  // namespace

std::string WeightMap::tensor_of(const Parameter& parameter) const {
  const WeightRule* rule = rule_for(*this, parameter);
  const std::string name = rule != nullptr ? spelled(rule->tensor, parameter) : parameter.name;
  return name.starts_with(kDecoder) ? decoder + name.substr(kDecoder.size()) : name;
}

bool WeightMap::stacks(const Parameter& parameter) const {
  const WeightRule* rule = rule_for(*this, parameter);
  return parameter.expert >= 0 && rule != nullptr && rule->tensor.find("{}") == std::string::npos;
}

bool WeightMap::interleaves(const Parameter& parameter) const {
  const WeightRule* rule = rule_for(*this, parameter);
  return rule != nullptr && rule->interleaved;
}

bool WeightMap::derives(const std::string& tensor) const {
  return std::any_of(derived.begin(), derived.end(),
                     [&](const std::string& ending) { return tensor.ends_with(ending); });
}

bool WeightMap::carries(const std::string& tensor) const {
  return std::any_of(carried.begin(), carried.end(),
                     [&](const std::string& beginning) { return tensor.starts_with(beginning); });
}

WeightMap expert_map(const std::string& router, const std::string& gate, const std::string& up,
                     const std::string& down) {
  return {.rules = {{"mlp.gate.weight", router},
                    {"mlp.experts.{}.gate_proj.weight", gate},
                    {"mlp.experts.{}.up_proj.weight", up},
                    {"mlp.experts.{}.down_proj.weight", down}}};
}

}  // namespace zerodrift
