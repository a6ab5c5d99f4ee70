#pragma once

#include <vector>

#include "generate/group_sampler.h"

namespace zerodrift {

// Resets the environment for each completion of each group, and gives the groups the prompts that
// it returns. Throws RunError if those break its contract.
void start_episodes(Environment& environment, const GroupSampling& sampling, const ModelSpec& spec,
                    std::vector<TrajectoryGroup>& groups);

}  // namespace zerodrift
