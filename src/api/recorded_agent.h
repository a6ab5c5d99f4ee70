#pragma once

#include <vector>

#include "serve/agent.h"

namespace zerodrift {

// Makes the requests that the log has for one batch of episodes. Every reply is sampled again; the
// log says only how long it was, since the agent's stop conditions are its own.
class RecordedAgent : public Agent {
 public:
  explicit RecordedAgent(std::span<const TrajectoryGroup> groups);

  std::vector<std::string> play(Service& service, std::span<const Start> episodes,
                                const std::function<bool()>& cancelled) override;

 private:
  std::vector<std::vector<AgentCall>> calls_;  // by episode
};

}  // namespace zerodrift
