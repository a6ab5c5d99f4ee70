#pragma once

#include <span>

#include "autograd/parameters.h"

namespace zerodrift {

// Consecutive rows of one pack: one prompt group, or with pack_tokens several. A pack's runs arrive
// last first, so the one with its first row closes it.
struct RowRun {
  Range rows;
  bool closes_pack = true;
  int32_t pack = 0;  // the index in the update of its first group
};

// A weight's gradient gains dy^T x over these runs, in their order.
struct GradientTerm {
  ParameterId weight = kNoParameter;
  Tensor dy;  // absent for a vector, which gains the column sums of x
  Tensor x;
  std::span<const RowRun> runs;
};

}  // namespace zerodrift
