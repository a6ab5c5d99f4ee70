#pragma once

#include <map>
#include <span>
#include <vector>

#include "autograd/parameters.h"
#include "kernels/device.h"

namespace zerodrift {

// Consecutive rows of one prompt group. A group's runs arrive last first.
struct RowRun {
  Range rows;
  bool closes_group = true;
};

// A weight's gradient gains dy^T x over these runs, in their order.
struct GradientTerm {
  ParameterId weight = kNoParameter;
  Tensor dy;  // absent for a vector, which gains the column sums of x
  Tensor x;
  std::span<const RowRun> runs;
};

// The gradient of one update: the left fold of one partial per prompt group. A partial sums its
// group's rows from last to first, in chains counted from the last, so how the rows are cut into
// runs and calls changes no bit.
class Gradients {
 public:
  // `tied` is the embedding, if the output head shares it.
  Gradients(Device& device, const Parameters& parameters, ParameterId tied);

  bool trains(ParameterId id) const { return static_cast<bool>(totals_[id]); }

  // Terms of parameters that are not trained are dropped.
  void accumulate(std::span<const GradientTerm> terms);
  // One group's part of an embedding's gradient.
  void accumulate_rows(ParameterId table, const Tensor& dy, const RowLists& lists);

  // Ends the update's sums. Until the next clear(), totals() is the gradient.
  void finish();
  void clear();

  // By ParameterId; absent where a parameter is not trained.
  const std::vector<Tensor>& totals() const { return totals_; }

 private:
  // A group whose remaining rows will come in a later call.
  struct OpenGroup {
    int64_t rows = 0;
    Tensor partial;
    Tensor chain;
  };

  OuterSum plan(const GradientTerm& term);

  Device& device_;
  std::vector<Tensor> totals_;
  std::map<ParameterId, OpenGroup> open_;
  // The lookups of a tied embedding fold apart from the head, or micro-batches would interleave
  // the two differently.
  ParameterId tied_;
  Tensor tied_lookups_;
};

}  // namespace zerodrift
