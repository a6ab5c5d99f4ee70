#pragma once

#include <cstdint>
#include <vector>

#include "policy/runtime.h"

namespace zerodrift {

inline constexpr int64_t kFloat = sizeof(float);

// The largest work that a plan must allow for.
struct Workload {
  int64_t prompt_length = 1;
  int64_t completion_length = 1;
  int64_t generations = 1;
  int64_t groups = 1;          // in one update, or one call to score
  int64_t sampled_groups = 1;  // in one rollout
  bool narrow = false;         // BF16 mode
  bool balanced = true;        // routers may have a balance loss, which sees every last token too
  // Among ranks: whether partials wait to be sent, and how many ranks' rows may all reach one's
  // experts, in the learner and in the sampler.
  bool sharded = false;
  int64_t learner_team = 1;
  int64_t sampler_team = 1;

  int64_t group_tokens() const { return generations * completion_length; }
  int64_t group_rows() const { return prompt_length + group_tokens(); }
  int64_t sampler_pages(int64_t prompts, int64_t sequences) const;
};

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
