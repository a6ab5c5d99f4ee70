#include "generate/group_sampler.h"

namespace zerodrift {

GroupSampling group_sampling(const Options& options, const ModelSpec& spec, int64_t batch,
                             int64_t first_prompt) {
  SamplingOptions sampling{.filter = token_filter(options, spec),
                           .max_tokens = options.max_completion_length,
                           .seed = options.seed};
  if (!options.ignore_eos) {
    sampling.stop_tokens = spec.eos_tokens;
    for (const int64_t token : options.eos_token_ids) sampling.stop_tokens.push_back(token);
  }
  return {.options = sampling,
          .generations = options.num_generations,
          .batch = batch,
          .first_prompt = first_prompt,
          .stop_strings = StopStrings::of(options)};
}

GroupSampler::GroupSampler(Generator& generator, const std::shared_ptr<const Snapshot>& version,
                           const GroupSampling& sampling, std::vector<TrajectoryGroup> groups)
    : generator_(generator),
      generations_(sampling.generations),
      max_tokens_(sampling.options.max_tokens),
      episodes_(sampling.options.park_at_stop),
      stop_strings_(sampling.stop_strings),
      progress_(groups.size() * generations_),
      sampled_{version->version, version->digest.hex(), std::move(groups)},
      activity_("sampling", std::ssize(progress_), episodes_ ? "episodes" : "sequences") {
  SamplingOptions options = sampling.options;
  for (int64_t g = 0; g < std::ssize(sampled_.groups); ++g) {
    TrajectoryGroup& group = sampled_.groups[g];
    group.trajectories.resize(generations_);
    for (int64_t c = 0; c < generations_; ++c) {
      options.key = {sampling.batch, sampling.place_of(g), c};
      const RequestId id =
          generator.submit(group.prompt, options, version, group.trajectories[c].own_prompt);
      if (g == 0 && c == 0) first_id_ = id;
    }
  }
}

bool GroupSampler::step() {
  StepOutput output = generator_.step();
  activity_.add_tokens(std::ssize(output.requests));
  for (RequestOutput& request : output.requests) {
    const int64_t index = request.id - first_id_;
    if (request.status == RequestStatus::kFailed) {
      fail<RunError>("the model's logits are not finite at token {} of a completion of row {}",
                     request.trajectory.value().size(), sampled_.groups[index / generations_].row);
    }
    auto& [tail, turn] = progress_[index];
    if (episodes_) turn.tokens.push_back(request.token.token);
    const bool at_stop_string = stop_strings_.completed_by(request.token.token, tail);
    if (at_stop_string) {
      if (request.status != RequestStatus::kDone) request.trajectory = generator_.abort(request.id);
      request.trajectory.value().finished = true;
    }
    if (!request.trajectory) continue;
    const Trajectory& so_far = trajectory_at(index) = std::move(*request.trajectory);
    if (!episodes_) {
      activity_.advance();
      continue;
    }
    turn.room = at_stop_string ? 0 : max_tokens_ - so_far.size();
    turns_.push_back({index, std::exchange(turn.tokens, {}), turn.room});
    tail.clear();
    ++waiting_;
  }
  return output.rows > 0;
}

void GroupSampler::feed(Feedback feedback) {
  --waiting_;
  const RequestId id = first_id_ + feedback.episode;
  if (!feedback.tokens.empty() &&
      std::ssize(feedback.tokens) < progress_[feedback.episode].turn.room) {
    return generator_.feed(id, feedback.tokens);
  }
  generator_.abort(id);
  Trajectory& trajectory = trajectory_at(feedback.episode);
  trajectory.append_fed(feedback.tokens);
  trajectory.finished = trajectory.finished && feedback.tokens.empty();
  trajectory.transcript = std::move(feedback.transcript);
  activity_.advance();
}

}  // namespace zerodrift
