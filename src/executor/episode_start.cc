#include "executor/episode_start.h"

#include <algorithm>

#include "base/float_mode.h"
#include "base/random.h"

namespace zerodrift {
namespace {

void take_prompts(std::span<Tokens> prompts, int64_t most_added, const ModelSpec& spec,
                  TrajectoryGroup& group) {
  const int64_t given = std::ssize(group.prompt);
  for (Tokens& prompt : prompts) {
    check_environment_tokens(prompt, spec,
                             fmt::format("the environment's prompt for row {}", group.row));
    group.trajectories.push_back({.own_prompt = std::move(prompt)});
  }
  share_common_prompt(group);
  if (group.prompt.empty()) {
    fail<RunError>("the environment's prompts for row {} must all begin with the same token",
                   group.row);
  }
  for (const Trajectory& one : group.trajectories) {
    const int64_t added =
        std::ssize(one.own_prompt) + std::max<int64_t>(std::ssize(group.prompt) - given, 0);
    if (added <= most_added) continue;
    fail<RunError>(
        "the environment's reset put {} tokens into the prompt of row {}, but memory is planned "
        "for {}; raise max_observation_length",
        added, group.row, most_added);
  }
}

}  // namespace

void check_environment_tokens(Indices tokens, const ModelSpec& spec, const std::string& what) {
  try {
    check_prompt(tokens, spec, what);
  } catch (const InputError& error) {
    throw RunError(error.what());
  }
}

void start_episodes(Environment& environment, const GroupSampling& sampling, const ModelSpec& spec,
                    std::vector<TrajectoryGroup>& groups) {
  const Random seeds(sampling.options.seed, Purpose::kEpisodes);
  const int64_t size = sampling.generations;
  std::vector<EpisodeStart> starts;
  for (int64_t g = 0; g < std::ssize(groups); ++g) {
    const double uniform = seeds.uniform({sampling.batch, sampling.place_of(g), 0, 0});
    starts.insert(starts.end(), size, {groups[g].row, static_cast<int64_t>(uniform * 0x1p31)});
  }
  std::vector<Tokens> prompts = call_for([&] { return environment.reset(starts); });
  if (prompts.empty()) return;
  if (prompts.size() != starts.size()) {
    fail<RunError>("the environment returned {} prompts for {} episodes", prompts.size(),
                   starts.size());
  }
  for (int64_t g = 0; g < std::ssize(groups); ++g) {
    take_prompts(std::span(prompts).subspan(g * size, size), environment.max_observation_length(),
                 spec, groups[g]);
  }
}

}  // namespace zerodrift
