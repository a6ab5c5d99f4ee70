#include "plan/workload.h"

#include <algorithm>

namespace zerodrift {

// A prompt that all but fills its last page can leave each sequence one page more.
int64_t most_pages(int64_t longest, int64_t fed, int64_t prompts, int64_t sequences) {
  const auto pages = [&](int64_t length) {
    const int64_t own = fed == 0 ? 0 : ceil_div(length % kPageSize + fed, kPageSize);
    return prompts * ceil_div(length, kPageSize) + sequences * own;
  };
  return std::max(pages(longest),
                  longest < kPageSize ? 0 : pages(longest - longest % kPageSize - 1));
}

int64_t Workload::sampler_pages(int64_t prompts, int64_t sequences) const {
  return most_pages(prompt_length, completion_length - 1, prompts, sequences);
}

Workload training_workload(const Options& options, int64_t prompt_length) {
  constexpr int64_t kLongestPrompt = int64_t{1} << 24;
  if (prompt_length < 1 || prompt_length > kLongestPrompt) {
    fail("the prompt length is {}, but must be from 1 to {}", prompt_length, kLongestPrompt);
  }
  return {.prompt_length = prompt_length,
          .completion_length = options.max_completion_length,
          .generations = options.num_generations,
          .groups = options.prompts_per_step,
          .sampled_groups = options.prompts_per_step * options.rollout_slices,
          .rollouts = options.rollout_ahead + 1,
          .narrow = options.dtype == "bfloat16",
          .balanced = options.router_aux_loss_coef != 0};
}

Workload checked_workload(std::span<const Group> groups, const ModelSpec& spec,
                          const Filter& filter) {
  Workload work{.groups = std::max<int64_t>(1, std::ssize(groups))};
  for (size_t g = 0; g < groups.size(); ++g) {
    check_prompt(groups[g].prompt, spec, fmt::format("prompt {}", g));
    work.prompt_length = std::max(work.prompt_length, std::ssize(groups[g].prompt));
    work.generations = std::max(work.generations, std::ssize(groups[g].completions));
    for (const Completion& completion : groups[g].completions) {
      work.completion_length = std::max(work.completion_length, std::ssize(completion.tokens));
      for (const int32_t token : completion.tokens) {
        if (token >= 0 && token < filter.vocabulary) continue;
        fail("a completion of prompt {} holds the token {}, but only 0 to {} can be sampled", g,
             token, filter.vocabulary - 1);
      }
    }
  }
  return work;
}

}  // namespace zerodrift
