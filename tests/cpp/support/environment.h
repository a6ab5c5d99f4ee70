// An environment whose feedback follows from the tokens, and a job that trains in it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "support/job.h"

namespace zerodrift::test {

// Answers a turn with up to five tokens, or now and then with none. They follow from the turn's
// tokens and the group's seed, so a change in either shows in a run's record.
class TinyEnvironment : public Environment {
 public:
  // With an `observation_length`, each episode adds up to that many tokens to its row's prompt.
  explicit TinyEnvironment(std::vector<Tokens> prompts, int64_t observation_length = 0)
      : prompts_(std::move(prompts)), observation_length_(observation_length) {}

  int64_t max_observation_length() const override { return observation_length_; }
  std::vector<Tokens> reset(std::span<const EpisodeStart> episodes) override;
  void step(std::span<const Turn> turns, const Reply& reply) override;

  // tiny_reward, plus a term for the turns that this environment has seen since its last reset. So
  // a reward that came after the next reset would change the run.
  Scores reward(const Rollout& rollout, int64_t step) const;
  // Of the latest reset, from 0.
  int64_t batch() const { return std::ssize(resets) - 1; }

  // If set, each reply comes from a thread of its own, after a random delay.
  std::optional<int64_t> delay_seed;
  // May change what reset() returns.
  std::function<void(std::vector<Tokens>& prompts)> after_reset;
  // If set, it gets each turn's feedback, and must do the replying.
  std::function<void(const Turn& turn, Feedback feedback, const Reply& reply)> answer;
  std::vector<std::vector<EpisodeStart>> resets;

 private:
  Feedback feedback_for(const Turn& turn);

  std::vector<Tokens> prompts_;
  int64_t observation_length_;
  std::vector<int64_t> turns_;  // by episode
  std::vector<std::jthread> repliers_;
};

// tiny_options(), with so many stop tokens that an episode has several short turns. A run
// saves a checkpoint only if it ends early.
Options episode_options();

// A job whose episodes have prompts of their own, unless `observation_length` is 0.
struct EpisodeJob : Job {
  explicit EpisodeJob(const Options& given = episode_options(),
                      Path model_folder = tiny_model("qwen3_moe"), int64_t observation_length = 6);

  std::shared_ptr<TinyEnvironment> environment;
};

// Plays one batch on the prompts, without a reward.
SampledGroups play_on(const Rig& rig, const std::shared_ptr<Environment>& environment,
                      const std::vector<Tokens>& prompts);

}  // namespace zerodrift::test
