#include "serve/agent.h"

#include <algorithm>
#include <exception>

#include "base/float_mode.h"

namespace zerodrift {

SampledGroups play_agent(Agent& agent, Service& service,
                         const std::shared_ptr<const Snapshot>& version,
                         const GroupSampling& sampling, std::vector<TrajectoryGroup> groups,
                         const std::function<bool()>& cancelled) {
  std::vector<Agent::Start> starts;
  SamplingOptions run = sampling.options;
  for (int64_t g = 0; g < std::ssize(groups); ++g) {
    for (int64_t c = 0; c < sampling.generations; ++c) {
      run.key = {sampling.batch, sampling.place_of(g), c};
      starts.push_back({groups[g].row, service.open_episode(version, run)});
    }
  }
  std::vector<std::string> transcripts;
  std::exception_ptr failure;
  try {
    transcripts = call_for([&] { return agent.play(service, starts, cancelled); });
  } catch (...) {
    failure = std::current_exception();
  }
  std::vector<std::vector<AgentCall>> calls;
  for (const Agent::Start& start : starts) calls.push_back(service.close_episode(start.episode));
  if (failure) std::rethrow_exception(failure);

  ZD_CHECK(transcripts.size() == starts.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    std::vector<Trajectory>& episodes = groups[i / sampling.generations].trajectories;
    episodes.push_back(join_calls(std::move(calls[i])));
    episodes.back().transcript = std::move(transcripts[i]);
  }
  std::ranges::for_each(groups, share_common_prompt);
  return {version->version, version->digest.hex(), std::move(groups)};
}

}  // namespace zerodrift
