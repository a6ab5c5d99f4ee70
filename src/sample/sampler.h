#pragma once

#include <vector>

#include "policy/runtime.h"

namespace zerodrift {

// Group i's tokens are drawn from the random stream (seed, batch, first_prompt + i * stride).
struct Stream {
  int64_t batch = 0;
  int64_t first_prompt = 0;
  int64_t stride = 1;
};

// Gives each group, which comes with its row and prompt, `num_generations` completions.
Rollout sample(const Runtime& runtime, const Options& options, std::vector<Group> groups,
               Stream stream);

}  // namespace zerodrift
