// From the requests that an agent made in an episode to trajectories that can be trained on.
#pragma once

#include <span>
#include <vector>

#include "sequence/trajectory.h"

namespace zerodrift {

// One of an agent's requests, answered.
struct AgentCall {
  Tokens prompt;
  int64_t seed = 0;
  Trajectory reply;    // may be empty where only the request matters
  int64_t length = 0;  // of the reply
};

// A call whose prompt begins with all of a trajectory's tokens joins it, and what the prompt adds
// counts as fed. Any other begins a trajectory. The result is the one with the shortest prompt,
// with the rest as its `later`, and is empty if there was no call. The calls' order is irrelevant.
Trajectory join_calls(std::vector<AgentCall> calls);

// The calls that an episode was joined from. Their replies have no tokens.
std::vector<AgentCall> calls_of(const TrajectoryGroup& group, const Trajectory& episode);

// Groups as the learner takes them: no trajectory is empty or has later ones, and no group is
// larger than the one that it came from. Groups that are not an agent's stay as they are.
struct LearnerGroups {
  explicit LearnerGroups(std::span<const TrajectoryGroup> sampled);

  struct Origin {
    int64_t group = 0;
    int64_t completion = 0;
    bool is_later = false;
  };

  std::vector<TrajectoryGroup> groups;
  std::vector<std::vector<Origin>> origins;  // by group, then trajectory

 private:
  void add_episodes(const TrajectoryGroup& group, int64_t index);
};

}  // namespace zerodrift
