// What a step among ranks will send, and how long its learners will take, from shapes alone.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "plan/rank_layout.h"
#include "plan/workload.h"

namespace zerodrift {

// The rates are one rank's, and a link carries that much each way.
struct StepAssumptions {
  std::optional<int64_t> step_tokens;  // the learners' rows; unset means the workload's most
  int64_t ranks_per_host = 8;          // consecutive ranks share a host
  double host_gb_per_s = 300;
  double network_gb_per_s = 50;
  double tflops = 400;
};

struct StepEstimate {
  // One for each of the metrics bytes_sent/*.
  struct Traffic {
    const char* kind;
    double inside_hosts = 0;  // bytes, like the next
    double between_hosts = 0;
    double seconds = 0;  // of the busiest rank's links, without the samplers' tokens
  };

  int64_t tokens = 0;
  int64_t packs = 0;
  std::array<Traffic, 4> traffic;
  double compute_seconds = 0;  // of the busiest learner's matmuls with weights
  double seconds = 0;          // of an update and its publication
};

// Takes groups to be equally long and unlike, routing to be even, and every pack to have a gradient
// for every expert and to repeat no token before it has held them all. Throws InputError for
// assumptions that make no sense.
StepEstimate estimate_step(const Model& model, const Options& options, const RankLayout& layout,
                           const Workload& work, const WorkLimits& limits,
                           const StepAssumptions& assumed);

}  // namespace zerodrift
