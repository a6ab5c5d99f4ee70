#pragma once

#include <cstdint>
#include <vector>

#include "plan/costs.h"

namespace zerodrift {

// Finds the fastest limits under which a workload fits in `room` bytes. Where none fit, it gives
// those that take least memory.
class Fitter {
 public:
  Fitter(const Model& model, const Costs& costs, const LimitOverrides& overrides,
         const Workload& work)
      : model_(model), costs_(costs), overrides_(overrides), work_(work) {}

  WorkLimits learning(int64_t room) const { return micro_batches(room, true); }
  WorkLimits scoring(int64_t room) const { return micro_batches(room, false); }
  WorkLimits generation(int64_t room) const;
  // For requests of any length, whose slots come before their pages.
  WorkLimits serving(int64_t room) const;
  // For a rank that does not learn.
  WorkLimits sampler_alone() const;
  // For a learner that shares `room` with a sampler at work beside it.
  WorkLimits learning_beside_sampler(int64_t room) const;
  // Adds as many running sequences as have pages, and at least one.
  WorkLimits with_sequences(WorkLimits limits, int64_t room) const;

 private:
  WorkLimits micro_batches(int64_t room, bool learns) const;
  WorkLimits with_parked(WorkLimits limits, int64_t room) const;
  // Raises `value`, a member of `limits`, towards `wanted` as far as the sampler fits.
  void grow(const WorkLimits& limits, int64_t& value, int64_t wanted, int64_t room) const;
  std::vector<int64_t> chunk_sizes() const;
  int64_t sampler_bytes(const WorkLimits& limits) const;

  const Model& model_;
  const Costs& costs_;
  LimitOverrides overrides_;
  const Workload& work_;
};

}  // namespace zerodrift
