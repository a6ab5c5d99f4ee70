#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

// With two batches to an epoch, the stops fall on epochs' ends and inside later epochs.
Options five_steps() {
  Options options = tiny_options();
  options.max_steps = 5;
  options.max_completion_length = 5;
  options.lr_scheduler_type = "linear";
  options.save_steps = 0;
  return options;
}

std::string unbroken(const Options& options) {
  const Job job(options);
  job.train();
  return job.record();
}

struct Schedule {
  const char* name;
  void (*apply)(Options&);
};

const std::array<Schedule, 9> kSchedules = {{
    {"Synchronous", [](Options&) {}},
    {"ReusedBatches", [](Options& o) { o.rollout_interval = 3; }},
    {"SampledAhead", [](Options& o) { o.rollout_ahead = 2; }},
    {"KlInBfloat16", [](Options& o) { std::tie(o.beta, o.dtype) = std::pair(0.5, "bfloat16"); }},
    {"Hopper", [](Options& o) { o = in_mode(o, "hopper"); }},
    {"Ampere", [](Options& o) { o = in_mode(o, "ampere"); }},
    {"Adapters", [](Options& o) { o = with_adapters(o); }},
    {"AdaptersAheadWithKlInBfloat16",
     [](Options& o) {
       o = with_adapters(o);
       std::tie(o.rollout_ahead, o.beta, o.dtype) = std::tuple(1, 0.5, "bfloat16");
     }},
    {"SlicesReusedAndAhead",
     [](Options& o) {
       o.prompts_per_step = o.rollout_ahead = 1;
       o.rollout_slices = 2;
       o.rollout_interval = 4;
     }},
}};

class Interrupted : public testing::TestWithParam<size_t> {
 protected:
  Interrupted() { kSchedules[GetParam()].apply(job_.options); }

  Job job_{five_steps()};
};

TEST_P(Interrupted, AfterEachStepInTurnARunEqualsTheUnbrokenOne) {
  const std::string expected = unbroken(job_.options);
  for (int64_t step = 1; step <= 5; ++step) {
    job_.options.stop_after_steps = step;
    job_.options.threads = 1 + step % 2;
    job_.options.gradient_checkpointing = step % 2 == 0;
    job_.options.max_running_sequences = step;
    const Outcome outcome = step == 1 ? job_.train() : job_.resume();
    EXPECT_EQ(outcome.step, step);
    EXPECT_EQ(outcome.stopped, step < 5);
  }
  EXPECT_EQ(job_.record(), expected);
}

TEST_P(Interrupted, ByAFailingRewardARunEqualsTheUnbrokenOne) {
  job_.callbacks.reward = [](const Rollout& rollout, int64_t step) {
    if (step >= 3) throw std::out_of_range("the judge is away");
    return tiny_reward(rollout, step);
  };
  expect_error<std::out_of_range>([&] { job_.train(); }, {"the judge is away"});
  job_.callbacks.reward = tiny_reward;
  job_.resume();
  EXPECT_EQ(job_.record(), unbroken(job_.options));
}

TEST_P(Interrupted, ByAStopDuringARewardTheSameTrainerGoesOnToTheUnbrokenResult) {
  Trainer trainer(job_.model, job_.options, job_.dataset);
  job_.callbacks.reward = [&, asked = false](const Rollout& rollout, int64_t step) mutable {
    if (step > 0 && !std::exchange(asked, true)) trainer.request_stop();
    return tiny_reward(rollout, step);
  };
  EXPECT_TRUE(trainer.train(job_.callbacks).stopped);
  job_.callbacks.reward = tiny_reward;
  EXPECT_FALSE(trainer.resume(job_.callbacks).stopped);
  EXPECT_EQ(job_.record(), unbroken(job_.options));
}

INSTANTIATE_TEST_SUITE_P(Schedules, Interrupted, testing::Range(size_t{0}, kSchedules.size()),
                         [](const auto& one) { return kSchedules[one.param].name; });

TEST(Resume, WithNoStepLeftRepublishesTheStoredVersion) {
  Job job;
  const Outcome trained = job.train();
  Trainer trainer(job.model, job.options, job.dataset);
  EXPECT_EQ(trainer.resume(job.callbacks).step, 3);
  const Rollout rollout = trainer.policy().generate(job.dataset.prompts, job.options);
  EXPECT_EQ(rollout.policy_version, 3);
  EXPECT_EQ(rollout.weights_digest, trained.weights_digest);
  for (const char* saved : {"final", "checkpoint-3"}) {
    EXPECT_TRUE(rollout.groups ==
                Policy(job.folder / saved).generate(job.dataset.prompts, job.options).groups);
  }
}

TEST(Resume, WithMoreStepsIsAnnouncedAndEqualsALongerRunUnderAConstantRate) {
  Job job;
  job.options.rollout_ahead = 1;
  job.train();
  job.options.max_steps = 5;
  job.resume();
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "extended from 3 steps to 5", job.notices);
  EXPECT_EQ(job.record(), unbroken(job.options));
}

TEST(Resume, RefusesWhateverWouldMakeItAnotherRun) {
  Job job;
  job.options.beta = 0.1;
  expect_error([&] { job.resume(); }, {"no checkpoint", "resume_from_checkpoint"});
  job.train();
  const std::string before = job.record();
  const auto resume_with = [&](const std::function<void(Job&)>& change) {
    return [&job, change] {
      Job other(job.options);
      other.options = job.options;
      change(other);
      other.resume();
    };
  };
  expect_error(resume_with([](Job& j) { j.options.seed = 1; }), {"seed was 42 and is now 1"});
  expect_error(resume_with([](Job& j) { j.options.max_steps = 2; }), {"stop_after_steps"});
  expect_error(resume_with([](Job& j) { j.dataset.prompts[4][0] ^= 1; }), {"dataset"});
  expect_error(resume_with([](Job& j) { j.dataset.digest = "other answers"; }), {"dataset"});
  expect_error(resume_with([&](Job& j) { j.model = job.folder / "final"; }), {"began from"});
  expect_error(
      resume_with([](Job& j) { j.model = tiny_model("qwen3_moe", R"({"rope_theta": 600})"); }),
      {"config has changed", "rope_theta was", "is now 600"});
  const TempFolder other_ends(job.model);
  put_file(other_ends / "generation_config.json", R"({"eos_token_id": 7})");
  expect_error(resume_with([&](Job& j) { j.model = other_ends.path(); }), {"eos_token_id was"});
  expect_error(resume_with([](Job& j) {
                 j.dataset.digest = "changed";
                 j.dataset.description = {{"system_prompt", "Be brief."}};
               }),
               {R"(system_prompt was null and is now "Be brief.")"});
  EXPECT_EQ(job.record(), before);
}

TEST(Resume, FromACheckpointThatStandsInForTheModelKeepsTheTokenizerOnceThatIsPruned) {
  const TempFolder model(tiny_model("qwen3_moe"));
  put_file(model / "tokenizer.json", "the tokenizer");
  put_file(model / "generation_config.json", R"({"eos_token_id": 2})");
  Job job(tiny_options(), model.path());
  job.options.save_steps = 1;
  job.options.save_total_limit = 1;
  job.options.stop_after_steps = 1;
  job.train();
  job.options.stop_after_steps.reset();
  job.model = job.folder / "checkpoint-1";
  job.resume();
  ASSERT_FALSE(std::filesystem::exists(job.model));
  EXPECT_EQ(read_file(job.folder / "final/tokenizer.json"), "the tokenizer");
  EXPECT_EQ(read_file(job.folder / "final/generation_config.json"), R"({"eos_token_id": 2})");
}

TEST(Resume, ScoresAnewABatchWhoseRewardsOverflowedTheGradient) {
  Job job(five_steps());
  job.options.scale_rewards = "none";
  job.options.rollout_ahead = 1;
  job.options.save_steps = 2;
  job.options.save_total_limit = 1;
  job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
    Scores scores = tiny_reward(rollout, step);
    if (step == 3) scores.rewards[0].values[0] = 1e60;
    return scores;
  };
  expect_error<RunError>([&] { job.train(); }, {"not finite"});
  EXPECT_TRUE(std::filesystem::exists(job.folder / "checkpoint-2"));
  job.callbacks.reward = tiny_reward;
  job.resume();
  EXPECT_EQ(job.record(), unbroken(job.options));
}

TEST(Resume, LosesNoStepToANoteThatIsNotJson) {
  Job job(five_steps());
  job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
    Scores scores = tiny_reward(rollout, step);
    if (step == 2) scores.notes.assign(scores.rewards[0].values.size(), "good work");
    return scores;
  };
  expect_error<RunError>([&] { job.train(); }, {"note", "not valid JSON"});
  EXPECT_TRUE(std::filesystem::exists(job.folder / "checkpoint-2"));
}

TEST(Stop, HidesNoErrorButARewards) {
  Job job;
  job.options.save_steps = 1;
  Trainer trainer(job.model, job.options, job.dataset);
  job.callbacks.on_step = [&](const std::string&) { trainer.request_stop(); };
  job.callbacks.on_save = [](const Path&) { throw std::out_of_range("the upload failed"); };
  expect_error<std::out_of_range>([&] { trainer.train(job.callbacks); }, {"the upload failed"});
}

TEST(NewRun, IsRefusedWhenAGroupHasNothingToCompare) {
  expect_error([] { Job({.num_generations = 1}).train(); }, {"num_generations is 1"});
  expect_error([] { Job({.temperature = 0}).train(); }, {"temperature is 0"});
}

}  // namespace
}  // namespace zerodrift::test
