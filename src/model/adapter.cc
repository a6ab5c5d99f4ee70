#include "model/adapter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"
#include "base/text.h"

namespace zerodrift {
namespace {

constexpr const char* kEveryProjection = "all-linear";

}  // namespace

bool names_module(const std::string& end, const std::string& module) {
  return module == end || module.ends_with("." + end);
}

std::string unwrapped(const std::string& module) {
  for (const std::string_view prefix :
       {"model.language_model.", "language_model.model.", "language_model."}) {
    if (module.starts_with(prefix)) return "model." + module.substr(prefix.size());
  }
  return module;
}

Adapters::Adapters(AdapterSpec spec, std::string experts_module, bool targets_reach_experts)
    : spec_(std::move(spec)),
      experts_module_(std::move(experts_module)),
      targets_reach_experts_(targets_reach_experts || spec_.targets.empty()) {
  if (spec_.targets.empty()) spec_.targets = {kEveryProjection};
}

std::string Adapters::experts_module(int64_t layer) const {
  return fmt::format("model.layers.{}.{}", layer, experts_module_);
}

bool Adapters::is_target(const std::string& module, bool routed) {
  bool found = false;
  for (const std::string& target : spec_.targets) {
    if (target != kEveryProjection && !names_module(unwrapped(target), module)) continue;
    matched_.insert(target);
    const bool names_experts = target == "gate_up_proj" || target.find('.') != std::string::npos;
    (!routed || targets_reach_experts_ || names_experts ? found : passed_over_) = true;
  }
  return found;
}

bool Adapters::wants(const std::string& module, const std::vector<std::string>& parts) {
  candidates_.push_back(module);
  const bool whole = is_target(module, !parts.empty());
  const auto named = std::count_if(parts.begin(), parts.end(),
                                   [&](const std::string& part) { return is_target(part, true); });
  if (!whole && named > 0 && named < std::ssize(parts)) {
    fail(
        "lora_target_modules names only one of gate_proj and up_proj, but routed experts adapt "
        "the two together; name both, or narrow it, as in mlp.gate_proj");
  }
  return whole || named > 0;
}

void Adapters::check_targets() const {
  for (const std::string& target : spec_.targets) {
    if (matched_.contains(target)) continue;
    if (!spec_.folder.empty()) {
      fail("{} adapts {}, which is no attention, MLP or fused expert projection of {}",
           spec_.folder.string(), target, spec_.base.string());
    }
    std::set<std::string> names;
    for (const std::string& module : candidates_)
      names.insert(module.substr(module.rfind('.') + 1));
    fail("lora_target_modules holds '{}', but this model's projections are {}", target,
         format_list(std::vector(names.begin(), names.end())));
  }
  if (all_.empty()) {
    fail(
        "lora_target_modules names only routed experts, which this architecture calls "
        "experts.gate_up_proj and experts.down_proj");
  }
}

bool Adapters::passed_over_experts() const {
  return passed_over_ &&
         std::ranges::none_of(all_, [](const Adapter& adapter) { return adapter.experts > 0; });
}

bool Adapters::passed_over_recurrent_layers() const {
  const auto within = [](const char* mixer) {
    return [mixer](const std::string& module) { return module.find(mixer) != std::string::npos; };
  };
  return std::ranges::any_of(candidates_, within(".linear_attn.")) &&
         std::ranges::any_of(all_, within(".self_attn."), &Adapter::module) &&
         std::ranges::none_of(all_, within(".linear_attn."), &Adapter::module);
}

std::vector<float> initial_values(const Parameter& parameter, int64_t seed) {
  std::vector<float> values(parameter.size());
  if (parameter.starts_at_zero) return values;
  // Keyed by name, so that an adapter starts the same whichever others there are.
  const auto stream = static_cast<int64_t>(Digest::of(parameter.name).low);
  const Random random(seed, Purpose::kAdapters);
  const double bound = 1 / std::sqrt(static_cast<double>(parameter.cols));
  for (int64_t i = 0; i < parameter.size(); ++i) {
    values[i] = static_cast<float>(bound * (2 * random.uniform({stream, i, 0, 0}) - 1));
  }
  return values;
}

}  // namespace zerodrift
