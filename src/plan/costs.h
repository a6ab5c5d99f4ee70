#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "plan/probe.h"
#include "plan/workload.h"

namespace zerodrift {

inline constexpr int64_t kFloat = sizeof(float);

// The device memory that work takes under given limits, in bytes. What a row costs in each stage is
// measured, and each mixer gives the size of its state; what the generator and the learner hold
// besides is worked out here.
class Costs {
 public:
  Costs(const Model& model, const Device& device, Precision precision);

  int64_t learning(const Workload& work, const WorkLimits& limits) const;
  int64_t scoring(const Workload& work, const WorkLimits& limits) const;
  // Of the partials of any one stage, which a learner holds while they travel.
  int64_t widest_partials() const { return std::ranges::max(trained_); }
  // The generator's two parts: its activations, and its mixers' caches.
  int64_t sampling(const Workload& work, const WorkLimits& limits) const;
  int64_t kv_cache(const Workload& work, const WorkLimits& limits) const;

 private:
  struct Sizes;
  Sizes sizes(const Workload& work, const WorkLimits& limits) const;
  StageCost layer_in_team(int64_t layer, int64_t team, int64_t rows,
                          const WorkLimits& limits) const;
  int64_t head_peak(const Workload& work, const WorkLimits& limits, const Sizes& s) const;

  const Model& model_;
  Precision precision_;
  StageCosts stages_;
  // By layer, and then for the head.
  std::vector<int64_t> trained_;  // the bytes of its gradients
  std::vector<int64_t> open_;     // of the unfinished chains that a split pack carries
  std::vector<int64_t> waiting_;  // of the rows that it carries besides on tensor cores
  int64_t row_bytes_;             // of the residual stream
  int64_t padding_;               // the most that alignment adds to one stage's tensors
};

}  // namespace zerodrift
