#include "api/recorded_environment.h"

#include <algorithm>

namespace zerodrift {

RecordedEnvironment::RecordedEnvironment(std::span<const TrajectoryGroup> groups,
                                         int64_t observation_length)
    : observation_length_(observation_length) {
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) {
      prompts_.push_back(whole_prompt(group, one));
      logged_.push_back(one);
    }
  }
}

std::vector<Tokens> RecordedEnvironment::reset(std::span<const EpisodeStart> episodes) {
  lengths_.assign(episodes.size(), 0);
  return episodes.empty() ? std::vector<Tokens>() : prompts_;
}

void RecordedEnvironment::step(std::span<const Turn> turns, const Reply& reply) {
  for (const Turn& turn : turns) {
    const Trajectory& logged = logged_.at(turn.episode);
    int64_t& length = lengths_[turn.episode];
    length += std::ssize(turn.tokens);
    Feedback feedback{turn.episode};
    const auto fed = std::ranges::find(logged.fed, length, &Range::begin);
    if (fed != logged.fed.end() && fed->size() <= turn.room) {
      feedback.tokens.assign(logged.tokens.begin() + fed->begin, logged.tokens.begin() + fed->end);
      length = fed->end;
    }
    reply(std::move(feedback));
  }
}

}  // namespace zerodrift
