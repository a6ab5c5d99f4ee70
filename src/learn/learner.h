#pragma once

#include <span>
#include <vector>

#include "learn/objective.h"
#include "learn/router_log.h"
#include "policy/runtime.h"

namespace zerodrift {

// By completion, then token.
using GroupScores = std::vector<std::vector<TokenScore>>;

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

struct Lesson {
  int64_t version = 0;              // of the weights that it was learned under
  std::vector<GroupScores> scores;  // by example
  Metrics metrics;
  RouterTotals routers;
  WorkCounts work;
  int64_t trained_tokens = 0;
};

// The learner's scores for given completions. It is the forward half of learn(), and changes
// nothing.
std::vector<GroupScores> score(const Runtime& runtime, const Filter& filter,
                               std::span<const Group> groups);

// Leaves the gradient of one update's loss in `gradients`, which must be clear.
Lesson learn(const Runtime& runtime, const Options& options, std::span<const Example> examples,
             Gradients& gradients);

// The two halves of learn(). Among peers, the first gives scores only for this rank's examples, and
// the second needs them all.
Lesson learn_share(const Runtime& runtime, const Options& options,
                   std::span<const Example> examples, Gradients& gradients);
void measure_lesson(const Options& options, const ModelSpec& spec,
                    std::span<const Example> examples, Lesson& lesson);

// Throws InputError if the options ask this model for a loss that it does not have.
void check_objective(const Options& options, const ModelSpec& spec);

}  // namespace zerodrift
