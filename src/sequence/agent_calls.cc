#include "sequence/agent_calls.h"

#include <algorithm>
#include <iterator>
#include <tuple>

namespace zerodrift {
namespace {

int64_t whole_length(const Trajectory& one) { return std::ssize(one.own_prompt) + one.size(); }

bool is_extended_by(const Trajectory& one, const Tokens& prompt) {
  return whole_length(one) <= std::ssize(prompt) &&
         std::equal(one.own_prompt.begin(), one.own_prompt.end(), prompt.begin()) &&
         std::equal(one.tokens.begin(), one.tokens.end(),
                    prompt.begin() + std::ssize(one.own_prompt));
}

void append_call(const AgentCall& call, Trajectory& to) {
  to.append_fed(std::span(call.prompt).subspan(whole_length(to)));
  const Trajectory& reply = call.reply;
  to.requests.push_back({to.size(), to.size() + reply.size(), call.seed});
  for (int64_t t = 0; t < reply.size(); ++t) {
    to.append_sampled(reply.tokens[t], reply.logprobs[t], reply.full_logprobs[t]);
  }
  to.finished = reply.finished;
}

}  // namespace

Trajectory join_calls(std::vector<AgentCall> calls) {
  std::ranges::sort(calls, {}, [](const AgentCall& call) {
    return std::tuple<size_t, const Tokens&, int64_t>(call.prompt.size(), call.prompt, call.seed);
  });
  std::vector<Trajectory> all;
  for (const AgentCall& call : calls) {
    Trajectory* longest = nullptr;
    for (Trajectory& one : all) {
      const bool longer = longest == nullptr || whole_length(one) > whole_length(*longest);
      if (longer && is_extended_by(one, call.prompt)) longest = &one;
    }
    if (longest == nullptr) longest = &all.emplace_back(Trajectory{.own_prompt = call.prompt});
    append_call(call, *longest);
  }
  if (all.empty()) return {.finished = true};
  Trajectory first = std::move(all.front());
  std::move(all.begin() + 1, all.end(), std::back_inserter(first.later));
  return first;
}

std::vector<AgentCall> calls_of(const TrajectoryGroup& group, const Trajectory& episode) {
  std::vector<AgentCall> calls;
  const auto add = [&](const Tokens& prompt, const Trajectory& one) {
    for (const auto& [begin, end, seed] : one.requests) {
      calls.push_back({prompt, seed, {.finished = one.finished}, end - begin});
      calls.back().prompt.insert(calls.back().prompt.end(), one.tokens.begin(),
                                 one.tokens.begin() + begin);
    }
  };
  add(whole_prompt(group, episode), episode);
  for (const Trajectory& one : episode.later) add(one.own_prompt, one);
  return calls;
}

LearnerGroups::LearnerGroups(std::span<const TrajectoryGroup> sampled) {
  for (int64_t g = 0; g < std::ssize(sampled); ++g) {
    const TrajectoryGroup& group = sampled[g];
    // Only an agent's episode can be empty.
    if (!group.trajectories.empty() &&
        (group.trajectories[0].tokens.empty() || !group.trajectories[0].requests.empty())) {
      add_episodes(group, g);
      continue;
    }
    groups.push_back(group);
    origins.emplace_back();
    for (int64_t c = 0; c < std::ssize(group.trajectories); ++c) origins.back().push_back({g, c});
  }
}

// The first trajectories come first, since they have most of their prompts in common.
void LearnerGroups::add_episodes(const TrajectoryGroup& group, int64_t index) {
  const size_t first_group = groups.size();
  const auto add = [&](Trajectory one, const Origin& origin) {
    const bool joins = groups.size() > first_group &&
                       groups.back().trajectories.size() < group.trajectories.size() &&
                       groups.back().trajectories[0].own_prompt[0] == one.own_prompt[0];
    if (!joins) {
      groups.push_back({group.row});
      origins.emplace_back();
    }
    groups.back().trajectories.push_back(std::move(one));
    origins.back().push_back(origin);
  };
  for (int64_t c = 0; c < std::ssize(group.trajectories); ++c) {
    Trajectory one = group.trajectories[c];
    one.own_prompt = whole_prompt(group, one);
    one.later.clear();
    one.transcript.clear();
    if (!one.tokens.empty()) add(std::move(one), {index, c});
  }
  for (int64_t c = 0; c < std::ssize(group.trajectories); ++c) {
    for (const Trajectory& one : group.trajectories[c].later) add(one, {index, c, true});
  }
  std::ranges::for_each(std::span(groups).subspan(first_group), share_common_prompt);
}

}  // namespace zerodrift
