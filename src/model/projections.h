#pragma once

#include <string>
#include <vector>

#include "model/scope.h"

namespace zerodrift {

// Linear maps of one input, each with its adapter if it is targeted.
class Projections {
 public:
  struct Output {
    std::string name;
    int64_t width = 0;
  };

  // Routed experts' projections share one adapter, as their fused tensor does in PEFT.
  Projections(const Scope& scope, const std::vector<Output>& outputs, int64_t inputs, bool bias);

  // W x + bias + B (scale * A x), for each output.
  std::vector<Var> operator()(const Pass& pass, const Var& x) const;

 private:
  // One A's outputs: those from `first` on, a B for each.
  struct Branch {
    size_t first = 0;
    std::vector<Linear> b;
  };

  void adapt(const Scope& scope, const std::string& module, int64_t rank, size_t first,
             std::span<const Output> outputs, int64_t inputs);

  std::vector<Linear> linears_;  // every W, then each branch's A
  std::vector<Branch> branches_;
  float scale_ = 1;
};

}  // namespace zerodrift
