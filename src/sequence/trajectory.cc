#include "sequence/trajectory.h"

namespace zerodrift {

std::vector<int64_t> Trajectory::targets() const {
  std::vector<int64_t> indices;
  int64_t next = 0;
  for (const Range& span : fed) {
    for (; next < span.begin; ++next) indices.push_back(next);
    next = span.end;
  }
  for (; next < size(); ++next) indices.push_back(next);
  return indices;
}

int64_t Trajectory::target_count() const {
  int64_t count = size();
  for (const Range& span : fed) count -= span.size();
  return count;
}

void Trajectory::append_sampled(int32_t token, float logprob, float full_logprob) {
  tokens.push_back(token);
  logprobs.push_back(logprob);
  full_logprobs.push_back(full_logprob);
}

void Trajectory::append_fed(std::span<const int32_t> more) {
  if (more.empty()) return;
  if (fed.empty() || fed.back().end != size()) fed.push_back({size(), size()});
  tokens.insert(tokens.end(), more.begin(), more.end());
  fed.back().end = size();
  logprobs.resize(tokens.size());
  full_logprobs.resize(tokens.size());
}

int64_t count_tokens(std::span<const TrajectoryGroup> groups) {
  int64_t tokens = 0;
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) {
      tokens += std::ssize(group.prompt) + std::ssize(one.tokens);
    }
  }
  return tokens;
}

int64_t count_sampled_tokens(std::span<const TrajectoryGroup> groups) {
  int64_t tokens = 0;
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) tokens += one.target_count();
  }
  return tokens;
}

std::vector<TrajectoryGroup> to_trajectories(std::span<const Group> groups) {
  std::vector<TrajectoryGroup> all;
  for (const Group& group : groups) {
    all.push_back({group.row, group.prompt});
    for (const auto& [tokens, logprobs, finished] : group.completions) {
      all.back().trajectories.push_back({tokens, logprobs, finished});
    }
  }
  return all;
}

SampledGroups to_trajectories(const Rollout& rollout) {
  return {rollout.policy_version, rollout.weights_digest, to_trajectories(rollout.groups)};
}

Rollout to_rollout(const SampledGroups& sampled) {
  Rollout rollout{sampled.policy_version, sampled.weights_digest};
  for (const TrajectoryGroup& group : sampled.groups) {
    rollout.groups.push_back({group.row, group.prompt});
    for (const Trajectory& one : group.trajectories) {
      rollout.groups.back().completions.push_back({one.tokens, one.logprobs, one.finished});
    }
  }
  return rollout;
}

}  // namespace zerodrift
