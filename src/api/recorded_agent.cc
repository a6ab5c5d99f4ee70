#include "api/recorded_agent.h"

namespace zerodrift {

RecordedAgent::RecordedAgent(std::span<const TrajectoryGroup> groups) {
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) calls_.push_back(calls_of(group, one));
  }
}

std::vector<std::string> RecordedAgent::play(Service& service, std::span<const Start> episodes,
                                             const std::function<bool()>& cancelled) {
  const auto inbox = std::make_shared<Inbox>();
  int64_t unanswered = 0;
  for (size_t i = 0; i < episodes.size(); ++i) {
    for (const AgentCall& call : calls_.at(i)) {
      service.submit({.prompts = {call.prompt},
                      .options = {.max_tokens = call.length, .seed = call.seed},
                      .episode = episodes[i].episode,
                      .recorded_finished = call.reply.finished,
                      .inbox = inbox});
      ++unanswered;
    }
  }
  while (unanswered > 0) {
    if (cancelled()) throw Stopped();
    for (const ChoiceOutput& output : inbox->take(std::chrono::milliseconds(50))) {
      if (output.finish == Finish::kError) throw RunError(output.error);
      service.accept(output.job);
      --unanswered;
    }
  }
  return std::vector<std::string>(episodes.size());
}

}  // namespace zerodrift
