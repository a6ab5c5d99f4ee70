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
      stop_strings_(sampling.stop_strings),
      tails_(groups.size() * generations_),
      sampled_{version->version, version->digest.hex(), std::move(groups)},
      activity_("sampling", std::ssize(sampled_.groups) * generations_, "sequences") {
  SamplingOptions options = sampling.options;
  for (int64_t g = 0; g < std::ssize(sampled_.groups); ++g) {
    TrajectoryGroup& group = sampled_.groups[g];
    group.trajectories.assign(generations_, {});
    const int64_t place = sampling.first_prompt + g * sampling.stride;
    for (int64_t c = 0; c < generations_; ++c) {
      options.key = {sampling.batch, sampling.places.empty() ? place : sampling.places[place], c};
      const RequestId id = generator.submit(group.prompt, options, version);
      if (g == 0 && c == 0) first_id_ = id;
    }
  }
}

bool GroupSampler::step() {
  StepOutput output = generator_.step();
  activity_.add_tokens(std::ssize(output.requests));
  for (RequestOutput& request : output.requests) {
    const int64_t index = request.id - first_id_;
    TrajectoryGroup& group = sampled_.groups[index / generations_];
    if (request.status == RequestStatus::kFailed) {
      fail<RunError>("the model's logits are not finite at token {} of a completion of row {}",
                     request.trajectory.value().size(), group.row);
    }
    if (stop_strings_.completed_by(request.token.token, tails_[index])) {
      if (!request.trajectory) request.trajectory = generator_.abort(request.id);
      request.trajectory.value().finished = true;
    }
    if (!request.trajectory) continue;
    group.trajectories[index % generations_] = std::move(*request.trajectory);
    activity_.advance();
  }
  return output.rows > 0;
}

}  // namespace zerodrift
