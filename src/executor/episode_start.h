#pragma once

#include <string>
#include <vector>

#include "generate/group_sampler.h"

namespace zerodrift {

// As check_prompt, but for the environment's tokens, so it throws RunError.
void check_environment_tokens(Indices tokens, const ModelSpec& spec, const std::string& what);

// Resets the environment for each completion of each group, and gives the groups the prompts that
// it returns. Throws RunError if those break its contract.
void start_episodes(Environment& environment, const GroupSampling& sampling, const ModelSpec& spec,
                    std::vector<TrajectoryGroup>& groups);

}  // namespace zerodrift
