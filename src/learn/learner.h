// Scores and gradients of whole groups. The work is first cut into micro-batches, and any of those
// may then be run, in their order.
#pragma once

#include <span>
#include <vector>

#include "learn/losses/loss.h"
#include "learn/router_log.h"

namespace zerodrift {

// How the work was cut. It depends on the limits, so it is kept out of the metrics.
struct WorkCounts {
  int64_t micro_batches = 0;
  int64_t chunks = 0;
  int64_t head_chunks = 0;
  int64_t splits_in_prompts = 0;
  int64_t splits_in_completions = 0;
  int64_t recomputed_layers = 0;

  void add(const WorkCounts& more);
};

// What running some micro-batches found.
struct LearnerOutput {
  std::vector<GroupScores> scores;  // by group; empty for one that was not run
  RouterTotals routers;
  WorkCounts work;

  // Adds the output of other micro-batches of the same update.
  void merge(LearnerOutput other);
};

// All that one update's forward and backward passes found, besides the gradient.
struct BackwardResult : LearnerOutput {
  int64_t version = 0;  // of the weights that ran
  int64_t trained_tokens = 0;
  Metrics metrics;
};

// Packs change no score.
std::vector<MicroBatchPlan> plan_scoring(std::span<const TrajectoryGroup> groups,
                                         const WorkLimits& limits, int64_t pack_tokens);
// The groups that have a gradient come first. The others are only scored. `pack_tokens` is the
// option of that name, where 1 leaves each group a pack of its own.
std::vector<MicroBatchPlan> plan_update(std::span<const TrajectoryGroup> groups, const Loss& loss,
                                        const ModelSpec& spec, const WorkLimits& limits,
                                        int64_t pack_tokens = 1);

// The forward half of forward_backward(). It changes nothing.
LearnerOutput score(const Runtime& runtime, const Filter& filter,
                    std::span<const TrajectoryGroup> groups, std::span<const MicroBatchPlan> plans);

// Leaves the loss's gradient in `gradients`, which must be clear.
LearnerOutput forward_backward(const Runtime& runtime, const Loss& loss,
                               std::span<const TrajectoryGroup> groups,
                               std::span<const MicroBatchPlan> plans, Gradients& gradients);

// Works out the metrics, in the order of the groups, once `output` has every group's scores.
BackwardResult measure_update(const Loss& loss, int64_t version, LearnerOutput output);

}  // namespace zerodrift
