#include "sequence/trajectory.h"

#include <algorithm>

#include "base/check.h"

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

int64_t Trajectory::episode_target_count() const {
  int64_t count = target_count();
  for (const Trajectory& one : later) count += one.target_count();
  return count;
}

std::vector<bool> Trajectory::fed_flags() const {
  std::vector<bool> flags(fed.empty() ? 0 : size());
  for (const Range& span : fed) std::fill_n(flags.begin() + span.begin, span.size(), true);
  return flags;
}

void Trajectory::set_fed(const std::vector<bool>& flags) {
  if (!flags.empty() && flags.size() != tokens.size())
    fail("a completion has {} tokens, but {} entries in is_fed", size(), flags.size());
  fed.clear();
  for (int64_t t = 0; t < std::ssize(flags); ++t) {
    if (!flags[t]) continue;
    if (t == 0 || !flags[t - 1]) fed.push_back({t, t});
    ++fed.back().end;
  }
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

Tokens whole_prompt(const TrajectoryGroup& group, const Trajectory& trajectory) {
  Tokens prompt = group.prompt;
  prompt.insert(prompt.end(), trajectory.own_prompt.begin(), trajectory.own_prompt.end());
  return prompt;
}

void share_common_prompt(TrajectoryGroup& group) {
  Tokens& common = group.prompt = group.trajectories.at(0).own_prompt;
  for (const Trajectory& one : group.trajectories)
    common.erase(std::ranges::mismatch(common, one.own_prompt).in1, common.end());
  for (Trajectory& one : group.trajectories)
    one.own_prompt = Tokens(one.own_prompt.begin() + std::ssize(common), one.own_prompt.end());
}

int64_t count_tokens(std::span<const TrajectoryGroup> groups) {
  int64_t tokens = 0;
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) {
      tokens += std::ssize(group.prompt) + std::ssize(one.own_prompt) + one.size();
    }
  }
  return tokens;
}

int64_t count_sampled_tokens(std::span<const TrajectoryGroup> groups) {
  int64_t tokens = 0;
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) tokens += one.episode_target_count();
  }
  return tokens;
}

std::vector<TrajectoryGroup> to_trajectories(std::span<const Group> groups) {
  std::vector<TrajectoryGroup> all;
  for (const Group& group : groups) {
    all.push_back({group.row, group.prompt});
    for (const Completion& one : group.completions) {
      all.back().trajectories.push_back(
          {one.tokens, one.logprobs, one.finished, {}, {}, one.own_prompt, one.transcript});
      all.back().trajectories.back().set_fed(one.is_fed);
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
      rollout.groups.back().completions.push_back({one.tokens, one.logprobs, one.finished,
                                                   one.fed_flags(), one.own_prompt,
                                                   one.transcript});
    }
  }
  return rollout;
}

}  // namespace zerodrift
