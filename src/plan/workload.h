#pragma once

#include <cstdint>
#include <span>

#include "policy/runtime.h"

namespace zerodrift {

// The largest work that a plan must allow for.
struct Workload {
  int64_t prompt_length = 1;
  int64_t completion_length = 1;
  int64_t generations = 1;
  int64_t groups = 1;          // in one update, or one call to score
  int64_t sampled_groups = 1;  // in one rollout
  int64_t rollouts = 1;        // held at once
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

// The workload of a training run whose longest prompt has this length.
Workload training_workload(const Options& options, int64_t prompt_length);

// The workload of scoring these groups. Throws InputError for a token that cannot be scored.
Workload checked_workload(std::span<const Group> groups, const ModelSpec& spec,
                          const Filter& filter);

// The most pages that prompts up to `longest` take, with sequences that each feed `fed` tokens
// more.
int64_t most_pages(int64_t longest, int64_t fed, int64_t prompts, int64_t sequences);

}  // namespace zerodrift
