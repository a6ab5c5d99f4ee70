// Which tensor of a family's files holds each parameter.
#pragma once

#include <string>
#include <vector>

#include "autograd/parameters.h"

namespace zerodrift {

// In a layer both names follow "layers.N.", and {} stands for a routed expert's number. Elsewhere
// they are whole. Parameters that get the same tensor are slices of it: expert after expert, and
// within one in the order of their declaration. Such a tensor has the shape [experts, outputs,
// inputs].
struct WeightRule {
  std::string parameter;
  std::string tensor;
  // The tensor is [experts, inputs, outputs] instead, or [experts, outputs] for biases, and the
  // parameters of one expert take its outputs in turn.
  bool interleaved = false;
};

struct WeightMap {
  // A parameter without a rule is stored under its own name.
  std::vector<WeightRule> rules;
  // What the files have in the place of "model.", with which all parameters but the head begin.
  std::string decoder = "model.";
  // Endings of tensors that follow from the config, which are neither read nor saved.
  std::vector<std::string> derived = {"rotary_emb.inv_freq"};
  // Beginnings of tensors that the model does not use, which are saved as they came.
  std::vector<std::string> carried = {"v_head."};

  std::string tensor_of(const Parameter& parameter) const;
  // Whether its tensor holds all the experts of its layer.
  bool stacks(const Parameter& parameter) const;
  bool interleaves(const Parameter& parameter) const;
  bool derives(const std::string& tensor) const;
  bool carries(const std::string& tensor) const;
};

// The map of a family whose files spell a layer's router and routed experts in these ways.
WeightMap expert_map(const std::string& router, const std::string& gate, const std::string& up,
                     const std::string& down);

}  // namespace zerodrift
