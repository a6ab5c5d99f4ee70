#pragma once

#include <cstdint>
#include <vector>

#include "plan/costs.h"

namespace zerodrift {

// Finds the fastest limits under which a workload fits in `room` bytes. Where none fit, it gives
// those that take least memory.
class Fitter {
 public:
  Fitter(const Model& model, const Costs& costs, const Options& options, const Workload& work)
      : model_(model), costs_(costs), options_(options), work_(work) {}

  WorkLimits learning(int64_t room) const { return sweep(room, true); }
  WorkLimits scoring(int64_t room) const { return sweep(room, false); }
  WorkLimits generation(int64_t room) const;
  // For a rank that does not learn.
  WorkLimits sampler_alone() const;
  // Adds as many running sequences as have pages, and at least one.
  WorkLimits with_sequences(WorkLimits limits, int64_t room) const;

 private:
  WorkLimits sweep(int64_t room, bool learns) const;
  std::vector<int64_t> chunk_sizes() const;
  int64_t sampler_bytes(const WorkLimits& limits) const;

  const Model& model_;
  const Costs& costs_;
  const Options& options_;
  const Workload& work_;
};

}  // namespace zerodrift
