// No layout, no timing of the replies and no stop changes a bit of a run of episodes.
#include <gtest/gtest.h>

#include <set>

#include "executor/cluster.h"
#include "support/environment.h"
#include "support/hooks.h"

namespace zerodrift::test {
namespace {

using EpisodeChange = std::function<void(EpisodeJob&)>;

std::string episode_record(const EpisodeChange& change, const Split& split = {},
                           std::optional<int64_t> delay_seed = {}) {
  EpisodeJob job;
  job.environment->delay_seed = delay_seed;
  change(job);
  train_on(split, job);
  for (const Json& metrics : job.lines("metrics.jsonl")) {
    EXPECT_EQ(metrics["sampling/sampling_logp_difference/max"], 0);
    // Dynamic sampling may discard the group that was checked.
    EXPECT_TRUE(job.options.dynamic_sampling || metrics["parity/tokens_checked"] > 0);
    EXPECT_GT(metrics["grad_norm"], 0);
  }
  return portable_record(job);
}

// With replies that come at once in one process, and late on each of the splits.
void expect_same_episodes(const EpisodeChange& change, const std::vector<Split>& splits) {
  const std::string expected = episode_record(change);
  int64_t seed = 0;
  for (const Split& split : splits)
    EXPECT_EQ(episode_record(change, split, ++seed), expected) << split.name();
}

TEST(Episodes, OfTheTinyEnvironmentHaveSeveralTurnsAndEveryKindOfEnd) {
  const EpisodeJob job;
  job.train();
  std::set<std::string> ends;
  std::set<size_t> prompt_lengths;
  for (const Json& line : job.lines("rollouts.jsonl")) {
    const bool fed_last = line.contains("completion_mask") && line["completion_mask"].back() == 0;
    ends.insert(fed_last ? "fed" : line["finish_reason"]);
    if (line["batch"] == 0 && line["group"] == 0) prompt_lengths.insert(line["prompt_ids"].size());
  }
  EXPECT_EQ(ends, (std::set<std::string>{"fed", "length", "stop"}));
  EXPECT_GT(prompt_lengths.size(), 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "turn 4",
                      job.column("rollouts.jsonl", "transcript").dump());
}

TEST(Episodes, AreTheSameUnderAnyLayoutInEveryArchitecture) {
  for (size_t i = 0; i < kArchitectures.size(); ++i) {
    SCOPED_TRACE(kArchitectures[i]);
    const auto plain = [&](EpisodeJob& job) {
      job.model = tiny_model(kArchitectures[i]);
      job.options = with_adapters(job.options, i % 3 == 1);
      job.options.dtype = i % 2 == 0 ? "float32" : "bfloat16";
      job.options.max_steps = 2;
    };
    const auto cut_up = [&](EpisodeJob& job) {
      plain(job);
      job.options.threads = 2 + i % 2;
      job.options.max_running_sequences = 1 + i % 4;
      job.options.micro_batch_tokens = 32;
      job.options.gradient_checkpointing = true;
    };
    EXPECT_EQ(episode_record(cut_up, {}, i), episode_record(plain));
  }
}

TEST(ConcurrencyOfEpisodes, NoSplitOfRanksChangesABit) {
  for (const char* dtype : {"float32", "bfloat16"}) {
    const auto change = [&](EpisodeJob& job) {
      job.model = tiny_model("grug_moe");
      job.options.dtype = dtype;
      job.options.max_steps = 2;
      job.options.prompts_per_step = 3;
    };
    // The last two have more samplers than there are groups.
    expect_same_episodes(change, {{1}, {2}, {2, 2}, {2, 1, 1}, {4, 2, 0, 4}, {6, 2, 4, 2}});
  }
}

TEST(ConcurrencyOfEpisodes, PlayingAheadOfTheLearnerChangesNoBit) {
  for (const auto& [ahead, interval] : {std::pair(1, 1), {2, 1}, {1, 2}, {0, 2}}) {
    SCOPED_TRACE(fmt::format("{} ahead, every {} steps", ahead, interval));
    const auto change = [&](EpisodeJob& job) {
      job.options = with_adapters(job.options, ahead == 2);
      job.options.max_steps = 4;
      job.options.beta = 0.1;
      job.options.rollout_ahead = ahead;
      job.options.rollout_interval = interval;
    };
    expect_same_episodes(change, {{1}, {2, 2}, {4, 2, 2, 2}});
  }
}

void sample_dynamically(EpisodeJob& job) {
  job.options.dynamic_sampling = true;
  job.callbacks.reward = patchy_reward;
}

TEST(ConcurrencyOfEpisodes, DynamicSamplingAndHooksChangeNoBit) {
  for (const int64_t ahead : {0, 1}) {
    const auto change = [&](EpisodeJob& job) {
      sample_dynamically(job);
      job.options.rollout_ahead = ahead;
      job.callbacks.hooks = {tiny_select_prompts(), tiny_advantage_func(), tiny_loss_func()};
    };
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "dynamic_sampling/tries 2", episode_record(change));
    expect_same_episodes(change, {{1}, {2}, {3, 1, 2}});
  }
}

TEST(ConcurrencyOfEpisodes, AResumeOnOtherRanksChangesNoBit) {
  for (const int64_t ahead : {0, 1}) {
    Options options = episode_options();
    options.max_steps = 5;
    options.rollout_ahead = ahead;
    options.rollout_interval = 2;
    const EpisodeJob whole(options);
    whole.train();
    EpisodeJob job(options);
    job.environment->delay_seed = 1;
    int64_t steps = 0;
    for (const Split& split : {Split{1}, Split{2, 1, 1}, Split{2, 2}}) {
      job.options.stop_after_steps = ++steps;
      EXPECT_TRUE(train_on(split, job, steps > 1).stopped);
    }
    job.options.stop_after_steps.reset();
    job.resume();
    EXPECT_EQ(portable_record(job), portable_record(whole)) << ahead;
  }
}

TEST(ConcurrencyOfEpisodes, InPacksAreTheSameOnAnyRanksAndAcrossAResume) {
  const auto change = [](EpisodeJob& job) {
    job.options.prompts_per_step = 5;
    job.options.pack_tokens = 90;
  };
  const std::string expected = episode_record(change);
  EXPECT_NE(expected, episode_record([](EpisodeJob& job) { job.options.prompts_per_step = 5; }));
  EXPECT_EQ(episode_record(change, {4, 2, 2, 2}, 1), expected);
  EpisodeJob job;
  change(job);
  int64_t steps = 0;
  for (const Split& split : {Split{2}, Split{3, 3}, Split{3, 2, 1}}) {
    job.options.stop_after_steps = ++steps;
    job.options.micro_batch_tokens = 32 * steps;
    train_on(split, job, steps > 1);
  }
  EXPECT_EQ(portable_record(job), expected);
}

// One episode's reply never comes, and the stop is requested in its place.
TEST(ConcurrencyOfEpisodes, AStopWhileTheyWaitIsResumedToTheSameBits) {
  for (const auto& [ahead, dynamic] : {std::pair(0, false), {1, true}}) {
    const auto change = [&](EpisodeJob& job) {
      job.options.rollout_ahead = ahead;
      if (dynamic) sample_dynamically(job);
    };
    const std::string expected = episode_record(change);
    for (const Split& split : {Split{1}, Split{2, 2}, Split{4, 2, 2, 2}}) {
      SCOPED_TRACE(fmt::format("{} ahead, dynamic {}, {}", ahead, dynamic, split.name()));
      EpisodeJob job;
      change(job);
      const auto body = [&](int rank) {
        Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
        if (rank == 0) {
          job.environment->answer = [&](const Turn& turn, Feedback feedback, const auto& reply) {
            if (job.environment->batch() == 2 && turn.episode == 4) return trainer.request_stop();
            reply(std::move(feedback));
          };
        }
        EXPECT_TRUE(trainer.train(job.callbacks).stopped);
      };
      EXPECT_EQ(run_ranks(split.ranks, body), "");
      job.environment->answer = nullptr;
      job.resume();
      EXPECT_EQ(portable_record(job), expected);
    }
  }
}

}  // namespace
}  // namespace zerodrift::test
