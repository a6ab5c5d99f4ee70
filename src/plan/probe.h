#pragma once

#include <cstdint>
#include <vector>

#include "model/model.h"

namespace zerodrift {

// The device memory that one stage of the model takes for each row, without its input and without
// its mixer's state.
struct StageCost {
  // Of a forward pass that records a tape, and of the backward pass through it.
  struct Taped {
    int64_t forward = 0;   // the peak
    int64_t tape = 0;      // what is held in between, without the output
    int64_t backward = 0;  // the peak, the output's gradient included
  };

  int64_t forward = 0;  // the peak with no tape
  Taped recomputed;     // the tape is FP32, and is run at once
  Taped kept;           // the tape is in the precision's own type, and in BF16 holds the input too
};

// Measured by running the real layers on a CountingDevice, so a new layer needs no formula.
struct StageCosts {
  StageCosts(const Model& model, const Device& device, Precision precision);

  StageCost entry;
  std::vector<StageCost> layers;
  StageCost head;
  int64_t most_tensors = 0;  // that any stage holds at once
  int64_t tape_tensors = 0;  // that any tape holds
};

}  // namespace zerodrift
