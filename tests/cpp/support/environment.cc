#include "support/environment.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "support/dice.h"

namespace zerodrift::test {

std::vector<Tokens> TinyEnvironment::reset(std::span<const EpisodeStart> episodes) {
  repliers_.clear();
  resets.emplace_back(episodes.begin(), episodes.end());
  turns_.assign(episodes.size(), 0);
  std::vector<Tokens> prompts;
  for (int64_t e = 0; observation_length_ > 0 && e < std::ssize(episodes); ++e) {
    Dice dice(episodes[e].group_seed + e);
    const Tokens seen = dice.indices(dice.between(0, observation_length_), kTinyVocabulary);
    Tokens& prompt = prompts.emplace_back(prompts_.at(episodes[e].row));
    prompt.insert(prompt.end(), seen.begin(), seen.end());
  }
  if (after_reset) after_reset(prompts);
  return prompts;
}

Feedback TinyEnvironment::feedback_for(const Turn& turn) {
  int64_t hash = resets.back().at(turn.episode).group_seed;
  for (const int32_t token : turn.tokens) hash = (31 * hash + token) % 1'000'003;
  Dice dice(hash);
  const int64_t length = std::min(dice.between(0, 5), turn.room);
  return {turn.episode, dice.indices(length, kTinyVocabulary),
          fmt::format("turn {} \"é\"\n", ++turns_[turn.episode])};
}

void TinyEnvironment::step(std::span<const Turn> turns, const Reply& reply) {
  for (const Turn& turn : turns) {
    Feedback feedback = feedback_for(turn);
    if (answer) {
      answer(turn, std::move(feedback), reply);
    } else if (delay_seed) {
      Dice dice(1000 * (100 * *delay_seed + turn.episode) + turns_[turn.episode]);
      const std::chrono::microseconds delay(dice.pick({0, 100, 500, 2000}));
      repliers_.emplace_back([=] {
        std::this_thread::sleep_for(delay);
        reply(feedback);
      });
    } else {
      reply(std::move(feedback));
    }
  }
}

Scores TinyEnvironment::reward(const Rollout& rollout, int64_t step) const {
  Scores scores = tiny_reward(rollout, step);
  auto turns = turns_.begin();
  for (std::optional<double>& value : scores.rewards[0].values) {
    value = value.value_or(0) + static_cast<double>(*turns++) / 8;
  }
  // A transcript reaches the logs only through the notes.
  for (const Group& group : rollout.groups) {
    for (const Completion& one : group.completions)
      scores.notes.push_back(Json{{"transcript", one.transcript}}.dump());
  }
  return scores;
}

Options episode_options() {
  Options options = tiny_options();
  options.max_completion_length = 24;
  options.save_steps = 0;
  options.eos_token_ids = {3, 7, 11, 15, 19, 23, 27, 31, 35};
  return options;
}

EpisodeJob::EpisodeJob(const Options& given, Path model_folder, int64_t observation_length)
    : Job(given, std::move(model_folder)),
      environment(std::make_shared<TinyEnvironment>(dataset.prompts, observation_length)) {
  dataset.environment = environment;
  callbacks.reward = std::bind_front(&TinyEnvironment::reward, environment);
}

SampledGroups play_on(const Rig& rig, const std::shared_ptr<Environment>& environment,
                      const std::vector<Tokens>& prompts) {
  rpc::Sample request{group_sampling(rig.options, rig.model.spec(), 0)};
  for (const Tokens& prompt : prompts)
    request.prompts.push_back({std::ssize(request.prompts), prompt});
  return rig.executor.play(std::move(request), environment).get();
}

}  // namespace zerodrift::test
