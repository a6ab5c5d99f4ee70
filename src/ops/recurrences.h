// Ops that carry a state of fixed size from row to row.
#pragma once

#include <memory>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// A pass's rows as scans, with the states that they read and write.
struct ScanRows {
  // A state's gradient collects in a slot that is empty until a later row has reached it.
  struct Entry {
    Scan scan;
    GradientSlot dbefore;  // null if nothing depends on it
    GradientSlot dafter;   // null if no row follows
  };

  // A wave's entries are independent, and may read the states that earlier waves write.
  std::vector<std::vector<Entry>> waves;
};

// See Convolution.
Var convolve(const Pass& pass, const Var& x, ParameterId weight, ScanRows rows);

// See Decay. The result is never rounded to BF16, which could not tell a slow decay from none.
Var decay(const Pass& pass, const Var& x, ParameterId log_rate, ParameterId bias);

// See DeltaRule.
struct DeltaInputs {
  Var q;
  Var k;
  Var v;
  Var beta;
  Var decay;
};

Var delta_rule(const Pass& pass, const DeltaInputs& inputs, ScanRows rows);

}  // namespace zerodrift
