#pragma once

#include <functional>
#include <map>
#include <span>
#include <utility>

#include "autograd/gradient_term.h"
#include "kernels/device.h"

namespace zerodrift {

// When a pack comes in several calls, a weight's last chain is seldom complete. Its sums so far
// would take as much memory as the weight, and a pass over that in each call. So for a large weight
// this holds the chain's rows back instead, until all have come. That changes no bit.
class WholeChains {
 public:
  using Sum = std::function<void(std::span<const GradientTerm>)>;

  explicit WholeChains(Device& device) : device_(device) {}

  // Whether a chain's rows take less memory than the weight.
  static bool holds_rows_of(int64_t outputs, int64_t inputs) {
    return kChainLength * (outputs + inputs) < outputs * inputs;
  }

  // Passes the terms on to `sum`, in up to two calls. A large weight's runs are then whole chains,
  // unless they close their pack.
  void add(std::span<const GradientTerm> terms, const Sum& sum);

  // Whether rows of any pack wait for this weight.
  bool holds(ParameterId weight) const;
  bool empty() const { return held_.empty(); }
  void clear() { held_.clear(); }

 private:
  // Both tensors have a chain's rows, and fill from the last.
  struct Held {
    Tensor dy;
    Tensor x;
    int64_t rows = 0;
  };
  struct Work;

  RowRun complete_held_chain(const GradientTerm& term, RowRun run, Work& work);
  RowRun hold_remainder(const GradientTerm& term, RowRun run, Work& work);

  Device& device_;
  std::map<std::pair<ParameterId, int32_t>, Held> held_;  // by weight, then pack
};

}  // namespace zerodrift
