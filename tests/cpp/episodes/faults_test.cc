// An environment that breaks its contract ends the run with a clear error and a checkpoint, from
// which the run goes on as if nothing had happened.
#include <gtest/gtest.h>

#include <map>

#include "executor/cluster.h"
#include "support/environment.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// It spoils one of the two: a batch's prompts, or the replies to one of its episodes.
struct Breach {
  const char* name;
  std::vector<std::string> words;  // of the error
  void (*in_reset)(std::vector<Tokens>& prompts) = nullptr;
  void (*in_step)(const Turn& turn, const Environment::Reply& reply) = nullptr;
};

void commit_breach(const Breach& breach, TinyEnvironment& environment) {
  environment.after_reset = [&](std::vector<Tokens>& prompts) {
    if (breach.in_reset != nullptr && environment.batch() == 2) breach.in_reset(prompts);
  };
  environment.answer = [&](const Turn& turn, Feedback feedback, const Environment::Reply& reply) {
    if (breach.in_step == nullptr || environment.batch() != 2) return reply(std::move(feedback));
    // The others never get a reply, so the failure has to end their wait.
    if (turn.episode == 4) breach.in_step(turn, reply);
  };
}

void expect_to_recover(const Breach& breach, const Split& split, int64_t ahead) {
  SCOPED_TRACE(fmt::format("{}, {} ahead", split.name(), ahead));
  Options options = episode_options();
  options.rollout_ahead = ahead;
  static std::map<int64_t, std::string> unbroken;  // the records, by rollout_ahead
  if (!unbroken.contains(ahead)) {
    const EpisodeJob whole(options);
    whole.train();
    unbroken[ahead] = portable_record(whole);
  }

  const EpisodeJob job(options);
  commit_breach(breach, *job.environment);
  const auto body = [&](int) {
    Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, breach.words);
    EXPECT_TRUE(std::filesystem::exists(job.folder / fmt::format("checkpoint-{}", 2 - ahead)));
    trainer.resume(job.callbacks);
  };
  EXPECT_EQ(run_ranks(split.ranks, body), "");
  EXPECT_EQ(portable_record(job), unbroken[ahead]);
}

class ConcurrencyOfBreaches : public testing::TestWithParam<Breach> {};

TEST_P(ConcurrencyOfBreaches, AreNamedAndLeaveACheckpointThatResumesToTheSameBits) {
  expect_to_recover(GetParam(), {1}, 1);
  expect_to_recover(GetParam(), {2, 2}, 0);
  // Every breach leaves by the path of a reset or a step that throws, so those try more layouts.
  if (GetParam().name != std::string("Throws")) return;
  expect_to_recover(GetParam(), {1}, 0);
  expect_to_recover(GetParam(), {4, 2, 2, 2}, 1);
}

using Prompts = std::vector<Tokens>;
using Reply = Environment::Reply;

INSTANTIATE_TEST_SUITE_P(
    OfReset, ConcurrencyOfBreaches,
    testing::Values(
        Breach{"Throws", {"no sandbox"}, [](Prompts&) { throw RunError("no sandbox"); }},
        Breach{"TooFewPrompts", {"5 prompts for 6 episodes"}, [](Prompts& all) { all.pop_back(); }},
        Breach{"AnEmptyPrompt", {"prompt for row", "no tokens"}, [](Prompts& all) { all[1] = {}; }},
        Breach{"ABadToken", {"prompt for row", "37"}, [](Prompts& all) { all[1].push_back(37); }},
        Breach{"NoCommonFirstToken",
               {"begin with the same token"},
               [](Prompts& all) { all[4][0] = (all[4][0] + 1) % kTinyVocabulary; }},
        Breach{"ALongPrompt",
               {"planned for 6", "max_observation_length"},
               [](Prompts& all) { all[1].resize(16); }},
        Breach{"ALongCommonPrompt",
               {"planned for 6", "max_observation_length"},
               [](Prompts& all) { all.assign(6, Tokens(16)); }}),
    [](const auto& breach) { return breach.param.name; });

INSTANTIATE_TEST_SUITE_P(
    OfStep, ConcurrencyOfBreaches,
    testing::Values(Breach{"Throws",
                           {"no tool"},
                           nullptr,
                           [](const Turn&, const Reply&) { throw RunError("no tool"); }},
                    Breach{"AnError",
                           {"timed out"},
                           nullptr,
                           [](const Turn&, const Reply& reply) {
                             reply({.episode = 4, .error = "timed out"});
                           }},
                    Breach{"TooManyTokens",
                           {"episode 4", "has room for"},
                           nullptr,
                           [](const Turn& turn, const Reply& reply) {
                             reply({4, Tokens(turn.room + 1)});
                           }},
                    Breach{"ABadToken",
                           {"fed to episode 4", "-1"},
                           nullptr,
                           [](const Turn&, const Reply& reply) { reply({4, {-1}}); }},
                    Breach{"TwoReplies",
                           {"episode 4", "awaits no reply"},
                           nullptr,
                           [](const Turn&, const Reply& reply) {
                             reply({4});
                             reply({4});
                           }},
                    Breach{"AnUnknownEpisode",
                           {"episode 6", "awaits no reply"},
                           nullptr,
                           [](const Turn&, const Reply& reply) { reply({6}); }},
                    Breach{"ANegativeEpisode",
                           {"episode -1", "awaits no reply"},
                           nullptr,
                           [](const Turn&, const Reply& reply) { reply({-1}); }}),
    [](const auto& breach) { return breach.param.name; });

TEST(ConcurrencyOfEpisodes, AReplyToABatchThatWasGivenUpReachesNoOther) {
  const EpisodeJob whole;
  whole.train();
  for (const Split& split : {Split{1}, Split{2, 1, 1}}) {
    const EpisodeJob job;
    Reply late;
    job.environment->answer = [&](const Turn& turn, Feedback feedback, const Reply& reply) {
      if (late) late({turn.episode, {5}, "", "too late"});
      if (!late && job.environment->batch() == 1) {
        late = reply;
        throw RunError("no tool");
      }
      reply(std::move(feedback));
    };
    const auto body = [&](int) {
      Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
      expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"no tool"});
      trainer.resume(job.callbacks);
    };
    EXPECT_EQ(run_ranks(split.ranks, body), "");
    late({0});
    EXPECT_EQ(portable_record(job), portable_record(whole));
  }
}

// The batch ahead never gets a reply, so the failed run must give it up in order to save.
TEST(ConcurrencyOfEpisodes, AFailureOfTheLearnerGivesUpTheBatchAhead) {
  for (const Split& split : {Split{1}, Split{2, 1, 1}, Split{4, 2, 2, 2}}) {
    EpisodeJob job;
    job.options.rollout_ahead = 1;
    job.environment->answer = [&](const Turn&, Feedback feedback, const Reply& reply) {
      if (job.environment->batch() != 2) reply(std::move(feedback));
    };
    job.callbacks.hooks.loss_func = {"fails", [&](const LossInput& input) {
                                       if (input.step == 1 && job.environment->answer)
                                         throw RunError("no loss");
                                       return LossOutput{0, input.mask};
                                     }};
    const auto body = [&](int) {
      Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
      expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"no loss"});
    };
    EXPECT_EQ(run_ranks(split.ranks, body), "");
    job.environment->answer = nullptr;
    EpisodeJob whole(job.options);
    whole.callbacks.hooks = job.callbacks.hooks;
    EXPECT_EQ(job.resume().weights_digest, whole.train().weights_digest);
  }
}

TEST(Episodes, AreRefusedInSupervisedTrainingAndInAResumeOfARunWithoutThem) {
  Job supervised(supervised_options());
  supervised.dataset.environment = EpisodeJob().environment;
  expect_error([&] { supervised.train(); }, {"nll", "environment"});

  EpisodeJob job;
  job.options.stop_after_steps = 1;
  job.train();
  job.dataset.environment = nullptr;
  expect_error([&] { job.resume(); }, {"data"});
}

}  // namespace
}  // namespace zerodrift::test
