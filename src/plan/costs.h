#pragma once

#include <cstdint>
#include <vector>

#include "plan/workload.h"
#include "policy/runtime.h"

namespace zerodrift {

inline constexpr int64_t kFloat = sizeof(float);

// The device memory that work takes under given limits, in bytes. What a row costs is measured, by
// running each stage of the model on a CountingDevice; what the sampler and the sweep hold besides
// is worked out here.
class Costs {
 public:
  explicit Costs(const Model& model);

  int64_t learning(const Workload& work, const WorkLimits& limits) const;
  int64_t scoring(const Workload& work, const WorkLimits& limits) const;
  // Without the KV cache.
  int64_t sampling(const Workload& work, const WorkLimits& limits) const;
  int64_t kv_cache(int64_t pages) const;

 private:
  // All but `trained` are per row, and leave out the stage's input.
  struct Stage {
    int64_t forward = 0;   // the peak with no tape
    int64_t tape = 0;      // what the tape holds, without the output
    int64_t backward = 0;  // the peak with a tape, the output's gradient included
    int64_t trained = 0;   // the size of its parameters' gradients
  };

  struct Sizes;
  Sizes sizes(const Workload& work, const WorkLimits& limits) const;
  Stage layer_in_team(int64_t layer, int64_t team) const;
  int64_t widest_forward(int64_t team) const;

  const Model& model_;
  int64_t row_bytes_;   // of the residual stream
  int64_t page_bytes_;  // in one layer
  int64_t rope_bytes_;  // per position
  int64_t padding_;     // the most that alignment adds to one stage's tensors
  Stage entry_;
  std::vector<Stage> layers_;
  Stage head_;
};

}  // namespace zerodrift
