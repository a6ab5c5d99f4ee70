// What an episode is made of, and which of its tokens are trained on.
#include <gtest/gtest.h>

#include <set>

#include "support/environment.h"
#include "support/fixed_model.h"

namespace zerodrift::test {
namespace {

// Every token ends a turn, so the environment alone decides the shape of an episode.
Options one_token_turns(int64_t limit) {
  Options options = episode_options();
  options.max_completion_length = limit;
  options.eos_token_ids.clear();
  for (int64_t token = 0; token < kTinyVocabulary; ++token) options.eos_token_ids.push_back(token);
  return options;
}

class EpisodeTurns : public testing::Test {
 protected:
  // Feeds each turn as many tokens as `length` says, and returns the first episode.
  Completion play_feeding(const Options& options,
                          const std::function<int64_t(const Turn&)>& length) {
    environment_.answer = [&](const Turn& turn, const Feedback& feedback, const auto& reply) {
      if (turn.episode == 0) rooms_.push_back(turn.room);
      reply({turn.episode, Tokens(length(turn), 5), feedback.transcript});
    };
    return policy_.play(environment_, prompts_, options).groups[0].completions[0];
  }

  const Policy policy_{tiny_model("mistral"), episode_options()};
  const std::vector<Tokens> prompts_ = tiny_dataset({5, 70, 1}).prompts;
  TinyEnvironment environment_{prompts_, 20};
  std::vector<int64_t> rooms_;  // of the first episode's turns
};

TEST_F(EpisodeTurns, FeedbackThatFillsTheRoomEndsTheEpisodeAsTruncated) {
  const Completion one = play_feeding(one_token_turns(4), [](const Turn&) { return 3; });
  EXPECT_EQ(rooms_, std::vector<int64_t>{3});
  EXPECT_EQ(one.is_fed, (std::vector{false, true, true, true}));
  EXPECT_FALSE(one.finished);
  EXPECT_TRUE(one.transcript.starts_with("turn 1"));
}

TEST_F(EpisodeTurns, FeedbackThatLeavesRoomForOneTokenIsFollowedByALastTurn) {
  const Completion one = play_feeding(
      one_token_turns(4), [](const Turn& turn) { return std::min<int64_t>(turn.room, 2); });
  EXPECT_EQ(rooms_, (std::vector<int64_t>{3, 0}));
  EXPECT_EQ(one.is_fed, (std::vector{false, true, true, false}));
  EXPECT_EQ(one.logprobs[1], 0);
  EXPECT_TRUE(one.finished);
  EXPECT_TRUE(one.transcript.starts_with("turn 2"));
}

TEST_F(EpisodeTurns, AStopStringEndsTheEpisodeAndDoesNotSpanTwoTurns) {
  Options options = one_token_turns(7);
  for (int32_t token = 0; token < kTinyVocabulary; ++token) options.token_texts[token] = "a";
  const auto one_token = [](const Turn& turn) { return std::min<int64_t>(turn.room, 1); };
  options.stop_strings = {"aa"};
  EXPECT_EQ(play_feeding(options, one_token).tokens.size(), 7);
  rooms_.clear();
  options.stop_strings = {"a"};
  EXPECT_TRUE(play_feeding(options, one_token).finished);
  EXPECT_EQ(rooms_, std::vector<int64_t>{0});
}

TEST_F(EpisodeTurns, WithoutFeedbackAreTheCompletionsOfGenerate) {
  TinyEnvironment silent(prompts_);
  silent.answer = [](const Turn& turn, const Feedback&, const auto& reply) {
    reply({turn.episode});
  };
  EXPECT_TRUE(policy_.play(silent, prompts_, episode_options(), 3) ==
              policy_.generate(prompts_, episode_options(), 3));
}

TEST_F(EpisodeTurns, AreScoredAsTheyWerePlayedAlsoAloneWithTheirWholePrompt) {
  const Options options = episode_options();
  const Rollout rollout = policy_.play(environment_, prompts_, options);
  EXPECT_TRUE(policy_.score(rollout.groups, options) == rollout.groups);
  std::set<size_t> own_lengths;
  for (const Group& group : rollout.groups) {
    for (Completion one : group.completions) {
      own_lengths.insert(one.own_prompt.size());
      Tokens whole = group.prompt;
      whole.insert(whole.end(), one.own_prompt.begin(), one.own_prompt.end());
      one.own_prompt.clear();
      const std::vector<Group> alone = {{0, whole, {one}}};
      EXPECT_TRUE(policy_.score(alone, options) == alone);
    }
  }
  EXPECT_GT(own_lengths.size(), 3);
}

TEST_F(EpisodeTurns, ShareWhatTheirPromptsHaveInCommon) {
  environment_.after_reset = [](std::vector<Tokens>& prompts) {
    prompts = {{4, 5, 6}, {4, 5}, {4, 5, 7, 8}};
  };
  const Options options = episode_options();
  const Rollout rollout = policy_.play(environment_, std::span(prompts_).first(1), options);
  const Group& group = rollout.groups[0];
  EXPECT_EQ(group.prompt, (Tokens{4, 5}));
  EXPECT_EQ(group.completions[0].own_prompt, Tokens{6});
  EXPECT_EQ(group.completions[1].own_prompt, Tokens{});
  EXPECT_EQ(group.completions[2].own_prompt, (Tokens{7, 8}));
  EXPECT_TRUE(policy_.score(rollout.groups, options) == rollout.groups);
}

// The logits never change, so turns that drew the same numbers would have the same tokens.
TEST(Episodes, DrawOtherRandomNumbersInEachTurn) {
  FixedRig rig(std::vector<float>(kTinyVocabulary, 0));
  rig.options = one_token_turns(21);
  const std::vector<Tokens> prompts = {{1}};
  const auto environment = std::make_shared<TinyEnvironment>(prompts);
  environment->answer = [](const Turn& turn, const Feedback&, const auto& reply) {
    reply({turn.episode, Tokens(std::min<int64_t>(turn.room, 1), 1)});
  };
  const SampledGroups played = play_on(rig, environment, prompts);
  for (const Trajectory& one : played.groups[0].trajectories) {
    std::set<int32_t> drawn;
    for (const int64_t t : one.targets()) drawn.insert(one.tokens[t]);
    EXPECT_EQ(one.target_count(), 11);
    EXPECT_GT(drawn.size(), 5);
  }
}

TEST(Episodes, HaveOneSeedInEachGroupWhichRepeatsAfterAResume) {
  const auto seeds_of = [](const EpisodeJob& job) {
    std::vector<int64_t> seeds;
    for (const std::vector<EpisodeStart>& batch : job.environment->resets) {
      for (size_t e = 0; e < batch.size(); ++e) {
        if (e % 3 == 0) seeds.push_back(batch[e].group_seed);
        EXPECT_EQ(batch[e].group_seed, seeds.back());
        EXPECT_TRUE(seeds.back() >= 0 && seeds.back() < int64_t{1} << 31);
      }
    }
    return seeds;
  };
  const EpisodeJob whole;
  whole.train();
  const std::vector<int64_t> seeds = seeds_of(whole);
  EXPECT_EQ(std::set(seeds.begin(), seeds.end()).size(), 6);

  EpisodeJob job;
  job.options.stop_after_steps = 1;
  job.train();
  job.options.stop_after_steps.reset();
  job.resume();
  EXPECT_EQ(seeds_of(job), seeds);
}

// A token's score depends on that token alone under fixed logits. So an episode must have the loss,
// the metrics and the head's gradient of its sampled tokens with nothing between them.
class EpisodeLoss : public testing::TestWithParam<const char*> {
 protected:
  EpisodeLoss() {
    rig_.options.loss_type = GetParam();
    rig_.options.max_completion_length = 16;
    rig_.options.beta = 0.1;
    rig_.options.entropy_coef = 0.05;
  }

  // The old and the reference's log-probs differ from the learner's.
  static Trajectory sampled_and_fed(const std::vector<int64_t>& lengths, bool finished) {
    Trajectory one{.finished = finished};
    for (size_t i = 0; i < lengths.size(); ++i) {
      if (i % 2 == 1) one.append_fed(Tokens(lengths[i], 2));
      for (int64_t t = 0; i % 2 == 0 && t < lengths[i]; ++t)
        one.append_sampled(static_cast<int32_t>(one.target_count() % 2), -1.1F, -1.1F);
    }
    return one;
  }

  std::string learn_beside_another(const Trajectory& one) const {
    const Trajectory other = sampled_and_fed({3}, true);
    const Learned learned = rig_.learn_trajectories(
        {{{0, {1}, {one, other}}},
         {{2, -1}},
         {{std::vector(one.size(), -0.7F), std::vector(other.size(), -0.7F)}}});
    EXPECT_NE(rig_.logit_gradient(learned, 0), 0);
    return fmt::format("{} tokens, gradient {:a} {:a}, {}", learned.backward.trained_tokens,
                       rig_.logit_gradient(learned, 0), rig_.logit_gradient(learned, 2),
                       json_line(learned.backward.metrics.values()));
  }

  FixedRig rig_{{0.2F, 0, -0.3F}};
};

TEST_P(EpisodeLoss, CountsFedTokensInNoSumAndNoDivisor) {
  for (const char* level : {"token", "sequence"}) {
    rig_.options.importance_sampling_level = level;
    EXPECT_EQ(learn_beside_another(sampled_and_fed({5, 4, 2, 1, 1, 3}, false)),
              learn_beside_another(sampled_and_fed({8}, false)));
  }
}

TEST_P(EpisodeLoss, CountsNoTokenOfATruncatedEpisodeWhereTruncationsAreMasked) {
  rig_.options.mask_truncated_completions = true;
  const std::string learned = learn_beside_another(sampled_and_fed({5, 4, 7}, false));
  EXPECT_TRUE(learned.starts_with("3 tokens")) << learned;
  EXPECT_EQ(learned, learn_beside_another(sampled_and_fed({1}, false)));
}

INSTANTIATE_TEST_SUITE_P(Types, EpisodeLoss,
                         testing::Values("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo",
                                         "luspo", "bnpo"));

TEST(Episodes, ThatEndInFeedbackAreMaskedAsTruncatedInARun) {
  EpisodeJob job;
  job.options.mask_truncated_completions = true;
  std::vector<std::vector<double>> masks;
  job.callbacks.hooks.loss_func = {"masks", [&](const LossInput& input) {
                                     masks.insert(masks.end(), input.mask.begin(),
                                                  input.mask.end());
                                     return LossOutput{0, input.mask};
                                   }};
  job.train();
  const std::vector<Json> lines = job.lines("rollouts.jsonl");
  ASSERT_EQ(masks.size(), lines.size());
  for (size_t i = 0; i < lines.size(); ++i) {
    const size_t length = lines[i]["completion_ids"].size();
    EXPECT_EQ(masks[i], lines[i]["finish_reason"] == "length"
                            ? std::vector(length, 0.0)
                            : lines[i].value("completion_mask", std::vector(length, 1.0)));
  }
}

}  // namespace
}  // namespace zerodrift::test
