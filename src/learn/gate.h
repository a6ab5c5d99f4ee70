// The proof, at run time, that sampler and learner agree.
#pragma once

#include <span>

#include "learn/learner.h"

namespace zerodrift {

// Absolute differences between the sampler's log-probs and the learner's.
struct Drift {
  double max = 0;
  double mean = 0;
};

// Compares every token, masked or not, bit for bit. Throws DriftError at the first difference.
Drift check_logprobs(std::span<const Group> sampled, std::span<const GroupScores> scored,
                     int64_t version);

// Throws DriftError unless every ratio was exactly 1 and nothing was clipped.
void check_ratios(const Lesson& lesson, const Options& options);

}  // namespace zerodrift
