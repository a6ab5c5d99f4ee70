#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "generate/request.h"
#include "policy/runtime.h"

namespace zerodrift {

// In one of an agent's episodes.
inline constexpr int64_t kMostAgentCalls = 1024;

// The largest work that a plan must allow for.
struct Workload {
  int64_t prompt_length = 1;
  int64_t completion_length = 1;
  int64_t generations = 1;
  int64_t groups = 1;          // in one update, or one call to score
  int64_t sampled_groups = 1;  // in one rollout; 0 if nothing is sampled
  int64_t rollouts = 1;        // held at once
  bool balanced = true;        // routers may have a balance loss, which sees every last token too
  // Among ranks: whether partials wait to be sent, and how many ranks split the experts, in the
  // learner and in the sampler.
  bool sharded = false;
  int64_t learner_team = 1;
  int64_t sampler_team = 1;
  // The bytes of gathered weights and arriving tensors that a learner holds: between layers, and
  // while the embedding or the head is in use or on its way.
  struct Transfers {
    int64_t inner = 0;
    int64_t outer = 0;
  } transfers;
  int64_t pack_tokens = 1;  // the rows at which a pack of groups is closed
  // Completions wait for feedback between turns. Their length includes any prompt of their own.
  bool episodes = false;
  bool agent = false;  // the service samples them, and each may make several trajectories

  int64_t group_tokens() const { return generations * completion_length; }
  int64_t group_rows() const { return prompt_length + group_tokens(); }
  int64_t pack_groups() const { return std::min(groups, pack_tokens); }
  int64_t pack_rows() const {
    return std::min(groups * group_rows(), pack_tokens - 1 + group_rows());
  }
  // The most that one micro-batch could merge. Among ranks, each pack travels alone.
  int64_t packs() const {
    return sharded ? 1 : ceil_div(groups * group_rows(), std::max(group_rows(), pack_tokens));
  }
  int64_t sampler_pages(int64_t prompts, int64_t sequences) const;
};

// The limits that the user has set, instead of leaving them to the plan.
struct LimitOverrides {
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> max_running_sequences;
  std::optional<bool> gradient_checkpointing;
};

LimitOverrides overrides_of(const Options& options);

// The workload of a training run whose longest prompt, or supervised example, has this length. A
// run of episodes gives its Environment::max_observation_length.
Workload training_workload(const Options& options, int64_t prompt_length,
                           std::optional<int64_t> observation_length = {});
// The options of an agent's run, which always has a service.
Options with_service(Options options);
// max_model_len, or its default in a run.
int64_t served_length(const Options& options);
Workload agent_workload(const Options& options);
// Of a service that runs this many requests at once.
Workload serving_workload(const Options& options, int64_t sequences);
Workload sampling_workload(std::span<const TrajectoryGroup> prompts, int64_t generations,
                           int64_t completion_length);
Workload scoring_workload(std::span<const TrajectoryGroup> groups);

// What a generator needs for this workload, within the limits.
GeneratorLimits generator_limits(const Workload& work, const WorkLimits& limits);

// Throws InputError for a token that cannot be scored.
void check_scorable(std::span<const TrajectoryGroup> groups, const ModelSpec& spec,
                    const Filter& filter);

}  // namespace zerodrift
