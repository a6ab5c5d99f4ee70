// A program that plays episodes by sending requests to the service, as it would to any server.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "generate/group_sampler.h"
#include "serve/service.h"

namespace zerodrift {

class Agent {
 public:
  struct Start {
    int64_t row = 0;  // in the dataset
    EpisodeId episode = 0;
  };

  virtual ~Agent() = default;

  // Plays one batch, and returns a transcript of each episode. A group's are consecutive. It should
  // throw soon after `cancelled` has returned true.
  virtual std::vector<std::string> play(Service& service, std::span<const Start> episodes,
                                        const std::function<bool()>& cancelled) = 0;
};

// Fills the groups, which come with their rows, with episodes that `version` has answered. A
// group's prompt is what its episodes' first prompts have in common, and may be empty.
SampledGroups play_agent(Agent& agent, Service& service,
                         const std::shared_ptr<const Snapshot>& version,
                         const GroupSampling& sampling, std::vector<TrajectoryGroup> groups,
                         const std::function<bool()>& cancelled);

}  // namespace zerodrift
