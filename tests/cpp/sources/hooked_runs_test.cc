// A run with hooks or dynamic sampling has one answer, and verify needs none of the user's code.
#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"
#include "support/hooks.h"

namespace zerodrift::test {
namespace {

constexpr int kHookedSteps = 5;

struct Feature {
  const char* name;
  int64_t ahead;
  int64_t slices;
  void (*apply)(Job&);
};

void use_everything(Job& job) {
  job.callbacks.hooks = {tiny_select_prompts(), tiny_advantage_func(), tiny_loss_func()};
  job.options.dynamic_sampling = true;
  job.options.dynamic_sampling_tries = 2;
  job.options.beta = 0.1;
  job.options.pack_tokens = 30;
}

const std::array<Feature, 6> kFeatures = {{
    {"SelectPrompts", 2, 1,
     [](Job& job) { job.callbacks.hooks.select_prompts = tiny_select_prompts(); }},
    {"AdvantageFunc", 1, 2,
     [](Job& job) { job.callbacks.hooks.advantage_func = tiny_advantage_func(); }},
    {"LossFunc", 1, 1, [](Job& job) { job.callbacks.hooks.loss_func = tiny_loss_func(); }},
    {"DynamicSampling", 2, 1, [](Job& job) { job.options.dynamic_sampling = true; }},
    {"AllInTurn", 0, 1, use_everything},
    {"AllSlicedAndAhead", 1, 2, use_everything},
}};

// It has the feature's schedule, but not the feature.
struct PlainJob : Job {
  explicit PlainJob(size_t feature) {
    options.max_steps = kHookedSteps;
    options.max_completion_length = 4;
    options.rollout_ahead = kFeatures[feature].ahead;
    options.rollout_slices = kFeatures[feature].slices;
    options.save_steps = 0;
    callbacks.reward = patchy_reward;
  }
};

struct HookedJob : PlainJob {
  explicit HookedJob(size_t feature) : PlainJob(feature) { kFeatures[feature].apply(*this); }
};

class Hooked : public testing::TestWithParam<size_t> {
 protected:
  static std::string expected() {
    const HookedJob job(GetParam());
    job.train();
    return portable_record(job);
  }

  HookedJob job_{GetParam()};
};

TEST_P(Hooked, ChangesTheRunAndIsReplayedWithoutTheHooks) {
  job_.options.save_steps = 3;
  EXPECT_NE(job_.train().weights_digest, PlainJob(GetParam()).train().weights_digest);
  const Path run = job_.folder.path();
  EXPECT_EQ(verify_run({run, {{"threads", 2}, {"max_running_sequences", 1}}}), kHookedSteps);
  EXPECT_EQ(verify_run({run, {}, {}, run / "checkpoint-3"}), kHookedSteps - 3);
}

TEST_P(Hooked, RanksChangeNoBit) {
  const std::string alone = expected();
  for (const Split& split : {Split{2, 2}, Split{3, 1, 2}}) {
    const HookedJob job(GetParam());
    train_on(split, job);
    EXPECT_EQ(portable_record(job), alone) << split.name();
  }
}

TEST_P(Hooked, StoppedAfterEachStepUnderAnotherLayoutEqualsTheUnbrokenRun) {
  for (int step = 1; step <= kHookedSteps; ++step) {
    job_.options.stop_after_steps = step;
    job_.options.threads = 1 + step % 2;
    job_.options.max_running_sequences = step;
    EXPECT_EQ(train_on(step == 2 ? Split{2, 1, 1} : Split(), job_, step > 1).step, step);
  }
  EXPECT_EQ(portable_record(job_), expected());
}

INSTANTIATE_TEST_SUITE_P(Features, Hooked, testing::Range(size_t{0}, kFeatures.size()),
                         [](const auto& one) { return kFeatures[one.param].name; });

constexpr size_t kEverything = kFeatures.size() - 1;

std::string with_everything() {
  const HookedJob job(kEverything);
  job.train();
  return portable_record(job);
}

// Each run gets one reward call further than the last, so the stops fall between the tries at a
// batch as well.
TEST(ConcurrencyOfHooks, AStopDuringAnyRewardLosesNoBit) {
  const std::string expected = with_everything();
  int stops = 0;
  for (int last_call = 1;; ++last_call) {
    HookedJob job(kEverything);
    Trainer trainer(job.model, job.options, job.dataset);
    job.callbacks.reward = [&, calls = std::make_shared<int>()](const Rollout& rollout,
                                                                int64_t step) {
      if (++*calls == last_call) trainer.request_stop();
      return patchy_reward(rollout, step);
    };
    if (!trainer.train(job.callbacks).stopped) break;
    ++stops;
    job.callbacks.reward = patchy_reward;
    job.resume();
    EXPECT_EQ(portable_record(job), expected) << "call " << last_call;
  }
  EXPECT_GT(stops, 4);
}

// The first try is then in the samplers' hands while the learner's hook fails.
TEST(HookedRanks, AFailureWhileSeparateSamplersAreAtWorkLosesNoBit) {
  HookedJob job(kEverything);
  job.callbacks.hooks.loss_func.call = [](const LossInput& input) {
    return input.step == 2 ? LossOutput() : tiny_loss_func().call(input);
  };
  const auto fails = [&](int) {
    Trainer trainer(job.model, Split{3, 1, 2}.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"loss_func objective"});
  };
  EXPECT_EQ(run_ranks(3, fails), "");
  job.callbacks.hooks.loss_func = tiny_loss_func();
  job.resume();
  EXPECT_EQ(portable_record(job), with_everything());
}

TEST(HookedRun, GoingBackToAnEarlierCheckpointLogsEachStepOnce) {
  HookedJob job(kEverything);
  job.options.save_steps = 1;
  job.train();
  job.resume(job.folder / "checkpoint-1");
  EXPECT_EQ(portable_record(job), with_everything());
}

TEST(HookedRun, ThatIsExtendedEqualsALongerOne) {
  HookedJob job(kEverything);
  job.options.max_steps = 2;
  job.options.save_steps = 2;
  job.train();
  job.options.max_steps = kHookedSteps;
  job.resume();
  EXPECT_EQ(portable_record(job), with_everything());
}

}  // namespace
}  // namespace zerodrift::test
