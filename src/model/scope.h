#pragma once

#include <string>

#include "autograd/parameters.h"
#include "model/adapter.h"
#include "ops/linear.h"
#include "ops/rowwise.h"

namespace zerodrift {

// Declares parameters under a name prefix, as layers are built.
class Scope {
 public:
  explicit Scope(Parameters& parameters, Adapters* adapters = nullptr)
      : parameters_(&parameters), adapters_(adapters) {}

  Scope in(const std::string& name) const;
  Scope layer(int64_t index) const;
  // Each parameter declared here is declared once per expert, with consecutive ids.
  Scope experts(int64_t count) const;

  ParameterId declare(Parameter parameter) const;

  // NAME.weight, and NAME.bias if asked for.
  Linear linear(const std::string& name, int64_t outputs, int64_t inputs, bool bias = false) const;
  RmsNorm norm(const std::string& name, int64_t width, float epsilon, bool from_one = false) const;

  // Null for a model without adapters.
  Adapters* adapters() const { return adapters_; }
  int64_t expert_count() const { return experts_; }
  // transformers' name for a projection declared here, in a model with adapters.
  std::string module(const std::string& name) const;

 private:
  Parameters* parameters_;
  Adapters* adapters_;
  std::string prefix_;
  int64_t layer_ = -1;
  int64_t experts_ = 0;
};

}  // namespace zerodrift
