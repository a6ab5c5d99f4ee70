// The metrics that follow from a step's rollouts alone, under TRL's names.
#pragma once

#include "train/stepper.h"

namespace zerodrift {

// Prompt and completion tokens, a prompt counting once per completion.
int64_t count_tokens(std::span<const Group> groups);

void measure_batch(const GradedBatch& graded, Range groups, Metrics& metrics);

}  // namespace zerodrift
