#pragma once

#include <vector>

#include "sequence/trajectory.h"
#include "zerodrift/environment.h"

namespace zerodrift {

// Gives one batch of episodes the prompts and the feedback that the log has for them. An episode
// that leaves the log's path ends there.
class RecordedEnvironment : public Environment {
 public:
  RecordedEnvironment(std::span<const TrajectoryGroup> groups, int64_t observation_length);

  int64_t max_observation_length() const override { return observation_length_; }
  std::vector<Tokens> reset(std::span<const EpisodeStart> episodes) override;
  void step(std::span<const Turn> turns, const Reply& reply) override;

 private:
  int64_t observation_length_;
  // By episode.
  std::vector<Tokens> prompts_;
  std::vector<Trajectory> logged_;
  std::vector<int64_t> lengths_;  // so far
};

}  // namespace zerodrift
