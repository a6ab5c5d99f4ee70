// Low-rank adapters (LoRA): which projections have one, and where its parameters are.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "autograd/parameters.h"
#include "io/files.h"

namespace zerodrift {

struct AdapterSpec {
  int64_t rank = 0;  // 0 for a model without adapters
  double alpha = 0;
  // PEFT doubles the rank and alpha of routed experts' gate and up when it fuses them itself.
  int64_t fused_multiple = 1;
  // Names of modules, or their ends. None means every projection.
  std::vector<std::string> targets;

  Path base;    // the folder of the frozen model
  Path folder;  // of the stored adapter, or empty for a new one
  int64_t seed = 0;

  explicit operator bool() const { return rank > 0; }
  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
};

// How PEFT sees a family.
struct PeftTraits {
  // What the decoder's modules begin with. Ours always begin with "model.".
  std::string decoder = "model.";
  // A regular expression for the modules outside the decoder that are named like its own.
  std::string lookalikes;
  // Whether all-linear, gate_proj, up_proj and down_proj reach the routed experts too.
  bool targets_reach_experts = true;
};

// Each of `weights` acts as W + scale * B A, with its own B and one A for all. For routed experts
// the ids are expert 0's.
struct Adapter {
  std::string module;   // as transformers names it
  int64_t experts = 0;  // 0 outside the routed experts
  ParameterId a = kNoParameter;
  std::vector<ParameterId> weights;
  std::vector<ParameterId> b;
};

// A model's adapters, gathered as its layers are built.
class Adapters {
 public:
  // `experts_module` is transformers' name for a layer's routed experts.
  Adapters(AdapterSpec spec, std::string experts_module, bool targets_reach_experts);

  explicit operator bool() const { return static_cast<bool>(spec_); }
  const AdapterSpec& spec() const { return spec_; }
  const std::vector<Adapter>& all() const { return all_; }
  // Every module that could have had an adapter.
  const std::vector<std::string>& candidates() const { return candidates_; }

  // Whether a module is targeted, under its own name or those of all its `parts`. Only the
  // projections of routed experts have parts.
  bool wants(const std::string& module, const std::vector<std::string>& parts = {});
  std::string experts_module(int64_t layer) const;
  void add(Adapter adapter) { all_.push_back(std::move(adapter)); }

  // Throws InputError for a target that named nothing.
  void check_targets() const;
  // Whether targets passed over the routed experts, as PEFT's do in this family, and left them all
  // without adapters.
  bool passed_over_experts() const;
  // Whether, in a hybrid, attention has adapters and the recurrent mixers have none.
  bool passed_over_recurrent_layers() const;

 private:
  bool is_target(const std::string& module, bool routed);

  AdapterSpec spec_;
  std::string experts_module_;
  bool targets_reach_experts_;
  bool passed_over_ = false;
  std::vector<Adapter> all_;
  std::vector<std::string> candidates_;
  std::set<std::string> matched_;
};

// Whether `end` is the module's name, or its last dot-separated parts.
bool names_module(const std::string& end, const std::string& module);

// Our name for a module that may have a wrapper's prefix, in any of transformers' spellings.
std::string unwrapped(const std::string& module);

// A new adapter's parameter: B is zero, and A is uniform within 1 / sqrt(inputs), as in PEFT.
std::vector<float> initial_values(const Parameter& parameter, int64_t seed);

}  // namespace zerodrift
