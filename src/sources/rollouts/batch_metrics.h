// The metrics that follow from a step's rollouts alone, under TRL's names.
#pragma once

#include "sources/rollouts/batch.h"

namespace zerodrift {

void measure_batch(const GradedBatch& graded, Range groups, Metrics& metrics);

}  // namespace zerodrift
