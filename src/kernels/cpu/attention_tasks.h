// Deals attention's backward pass to tasks, so that every gradient has a single writer.
#pragma once

#include <span>
#include <vector>

#include "kernels/arguments.h"

namespace zerodrift {

// For one KV head.
struct AttentionTask {
  std::span<const KeySpan> spans;  // whose gradients it writes, by ascending position
  Range tiles;                     // all that see those
  bool queries = false;            // whether it writes the tiles' query gradients too
};

// Both kinds of gradient need the same probabilities, so a task that takes a whole sequence
// computes them once, not twice. That is done only if it leaves at least `least_sequences` such
// tasks.
std::vector<AttentionTask> attention_tasks(std::span<const KeySpan> spans, int64_t tiles,
                                           int64_t least_sequences);

}  // namespace zerodrift
