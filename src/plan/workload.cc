#include "plan/workload.h"

#include <algorithm>

#include "learn/losses/supervised.h"

namespace zerodrift {

// A completion's last token is never run, so it takes no place.
int64_t Workload::sampler_pages(int64_t prompts, int64_t sequences) const {
  return most_pages(prompt_length, completion_length - 1, prompts, sequences);
}

LimitOverrides overrides_of(const Options& options) {
  return {options.micro_batch_tokens, options.max_running_sequences,
          options.gradient_checkpointing};
}

Workload training_workload(const Options& options, int64_t prompt_length,
                           std::optional<int64_t> observation_length) {
  constexpr int64_t kLongestPrompt = int64_t{1} << 24;
  if (prompt_length < 1 || prompt_length > kLongestPrompt) {
    fail("the prompt length is {}, but must be from 1 to {}", prompt_length, kLongestPrompt);
  }
  // An observation may be shared by a group, or each episode's own.
  const int64_t observation = observation_length.value_or(0);
  if (observation < 0 || observation > kLongestPrompt)
    fail("max_observation_length is {}, but must be from 0 to {}", observation, kLongestPrompt);
  // Dynamic sampling holds all its tries at a batch until it has chosen among them.
  const int64_t tries = options.dynamic_sampling ? options.dynamic_sampling_tries : 1;
  Workload work{.prompt_length = prompt_length + observation,
                .completion_length = options.max_completion_length + observation,
                .generations = options.num_generations,
                .groups = options.prompts_per_step,
                .sampled_groups = options.prompts_per_step * options.rollout_slices,
                .rollouts = options.rollout_ahead + tries,
                .balanced = options.router_aux_loss_coef != 0,
                .pack_tokens = options.pack_tokens.value_or(1),
                .episodes = observation_length.has_value()};
  if (is_supervised(options)) {
    // At worst, every token of an example but its first is a label.
    work.prompt_length = work.generations = 1;
    work.completion_length = std::max<int64_t>(1, prompt_length - 1);
    work.sampled_groups = 0;
  }
  return work;
}

Options with_service(Options options) {
  options.serve_port = options.serve_port.value_or(0);
  return options;
}

int64_t served_length(const Options& options) {
  return options.max_model_len.value_or(std::max<int64_t>(4096, 2 * options.max_completion_length));
}

Workload agent_workload(const Options& options) {
  if (options.sampler_ranks > 0) {
    fail("sampler_ranks is {}, but rank 0 serves all of an agent's requests, so those would idle",
         options.sampler_ranks);
  }
  Workload work = training_workload(options, 1, 0);
  work.completion_length = served_length(options);
  work.groups *= kMostAgentCalls;
  work.agent = true;
  return work;
}

// A request's first sampled token is run in its own copy of the prompt's last page.
Workload serving_workload(const Options& options, int64_t sequences) {
  return {.prompt_length = served_length(options),
          .completion_length = 2,
          .sampled_groups = options.max_running_sequences.value_or(sequences)};
}

Workload sampling_workload(std::span<const TrajectoryGroup> prompts, int64_t generations,
                           int64_t completion_length) {
  Workload work{.completion_length = completion_length,
                .generations = generations,
                .sampled_groups = std::max<int64_t>(1, std::ssize(prompts))};
  for (const TrajectoryGroup& group : prompts) {
    work.prompt_length = std::max(work.prompt_length, std::ssize(group.prompt));
    for (const Trajectory& one : group.trajectories) {
      work.completion_length =
          std::max(work.completion_length, std::ssize(one.own_prompt) + completion_length);
    }
  }
  return work;
}

Workload scoring_workload(std::span<const TrajectoryGroup> groups) {
  Workload work{.groups = std::max<int64_t>(1, std::ssize(groups))};
  for (const TrajectoryGroup& group : groups) {
    work.prompt_length = std::max(work.prompt_length, std::ssize(group.prompt));
    work.generations = std::max(work.generations, std::ssize(group.trajectories));
    for (const Trajectory& one : group.trajectories) {
      work.completion_length =
          std::max(work.completion_length, std::ssize(one.own_prompt) + one.size());
    }
  }
  return work;
}

GeneratorLimits generator_limits(const Workload& work, const WorkLimits& limits) {
  const int64_t all = work.sampled_groups * work.generations;
  const int64_t sequences = std::min({limits.running_sequences, limits.chunk_rows, all});
  const int64_t prefilled = work.episodes ? work.group_rows() : work.prompt_length;
  return {.rows = std::min(limits.chunk_rows, std::max(sequences, work.sampled_groups * prefilled)),
          .head_rows = std::min(sequences, limits.head_rows),
          .sequences = sequences,
          // Each running sequence may have a prompt of its own, and those a beginning in common.
          .prefixes = std::min(sequences, work.sampled_groups) + 1,
          .pages = std::min(limits.kv_pages, work.sampler_pages(work.sampled_groups, all)),
          .positions = work.prompt_length + work.completion_length,
          .parked = work.episodes ? std::min(limits.parked_sequences, all - sequences) : 0};
}

void check_scorable(std::span<const TrajectoryGroup> groups, const ModelSpec& spec,
                    const Filter& filter) {
  for (size_t g = 0; g < groups.size(); ++g) {
    check_prompt(groups[g].prompt, spec, fmt::format("prompt {}", g));
    for (const Trajectory& one : groups[g].trajectories) {
      if (!one.own_prompt.empty()) check_prompt(one.own_prompt, spec, fmt::format("prompt {}", g));
      if (!one.fed.empty())
        check_prompt(one.tokens, spec, fmt::format("a completion of prompt {}", g));
      for (const int64_t t : one.targets()) {
        if (one.tokens[t] >= 0 && one.tokens[t] < filter.vocabulary) continue;
        fail("a completion of prompt {} holds the token {}, but only 0 to {} can be sampled", g,
             one.tokens[t], filter.vocabulary - 1);
      }
    }
  }
}

}  // namespace zerodrift
