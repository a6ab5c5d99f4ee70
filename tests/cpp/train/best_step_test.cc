// Ending on the best checkpoint, and ending early.
#include <gmock/gmock.h>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

class Ending : public testing::Test {
 protected:
  Ending() {
    job_.options.max_steps = 5;
    job_.options.max_completion_length = 4;
    job_.options.save_steps = 1;
    job_.callbacks.on_step = [this](const std::string& line) { step_ = Json::parse(line)["step"]; };
  }

  void best_is(int64_t best) {
    job_.callbacks.best_step = [this, best] {
      return step_ < best ? std::nullopt : std::optional(best);
    };
  }

  std::string digest_at(int64_t step) const {
    return job_.column("metrics.jsonl", "weights_digest")[step - 1];
  }
  std::string final_digest() const { return Policy(job_.folder / "final").weights_digest(); }

  std::string checkpoints() const {
    std::string steps;
    for (const std::string& name : list_folder(job_.folder.path())) {
      if (name.starts_with("checkpoint-")) steps += name.back();
    }
    return steps;
  }

  Job job_;
  int64_t step_ = 0;
};

TEST_F(Ending, PruningSparesTheBestAndTheNewestAndTheBestIsTheFinalModel) {
  job_.options.overwrite_output_dir = true;
  best_is(2);
  for (const auto& [limit, expected] :
       {std::pair(1, "1 2 23 24 25 "), {2, "1 12 23 24 25 "}, {3, "1 12 123 234 245 "}}) {
    job_.options.save_total_limit = limit;
    std::string kept;
    job_.callbacks.on_save = [&](const Path&) { kept += checkpoints() + " "; };
    const Outcome outcome = job_.train();
    EXPECT_EQ(kept, expected);
    EXPECT_EQ(outcome.step, 5);
    EXPECT_EQ(outcome.weights_digest, digest_at(2));
    EXPECT_EQ(final_digest(), digest_at(2));
  }
  EXPECT_THAT(job_.notices, testing::HasSubstr("the best one, that of step 2"));
}

TEST_F(Ending, OnTheBestStepWorksAmongRanksAndWithAdapters) {
  job_.options = with_adapters(job_.options);
  best_is(3);
  const Outcome outcome = train_on({3, 2, 1}, job_);
  EXPECT_EQ(outcome.weights_digest, digest_at(3));
  EXPECT_EQ(final_digest(), digest_at(3));
}

TEST_F(Ending, OnTheBestStepKeepsTheLastOneForALongerRun) {
  Job longer(job_.options);
  longer.options.max_steps = 7;
  job_.options.save_steps = 0;
  Trainer trainer(job_.model, job_.options, job_.dataset);
  job_.callbacks.on_start = [&](int64_t) { trainer.request_save(); };
  best_is(1);
  trainer.train(job_.callbacks);
  EXPECT_EQ(trainer.policy().version(), 1);
  EXPECT_EQ(checkpoints(), "15");

  job_.options.max_steps = 7;
  job_.callbacks = longer.callbacks;
  EXPECT_EQ(job_.resume().weights_digest, longer.train().weights_digest);
}

TEST_F(Ending, AStopLeavesTheLastWeightsAndNoFinalModel) {
  best_is(1);
  job_.options.stop_after_steps = 3;
  const Outcome outcome = job_.train();
  EXPECT_EQ(outcome.weights_digest, digest_at(3));
  EXPECT_FALSE(std::filesystem::exists(job_.folder / "final"));
}

TEST_F(Ending, OnABestStepThatWasNeverSavedFailsAndLosesNothing) {
  job_.options.save_steps = 0;
  best_is(2);
  expect_error<RunError>([&] { job_.train(); }, {"best step is 2", "checkpoint-5"});
  job_.callbacks.best_step = nullptr;
  job_.resume();
  EXPECT_EQ(final_digest(), digest_at(5));
}

TEST_F(Ending, OnRequestWritesTheFinalModelAndTheSameTrainerCanGoOn) {
  const Job unbroken(job_.options);
  unbroken.train();
  Trainer trainer(job_.model, job_.options, job_.dataset);
  job_.callbacks.on_save = [&](const Path&) {
    if (step_ == 2) trainer.request_finish();
    if (step_ == 3) trainer.request_stop();
  };
  const Outcome outcome = trainer.train(job_.callbacks);
  EXPECT_EQ(outcome.step, 2);
  EXPECT_FALSE(outcome.stopped);
  EXPECT_EQ(final_digest(), digest_at(2));
  EXPECT_EQ(verify_run({job_.folder.path()}), 2);

  EXPECT_TRUE(trainer.resume(job_.callbacks).stopped);
  trainer.resume(job_.callbacks);
  EXPECT_EQ(job_.record(), unbroken.record());
}

TEST_F(Ending, OnRequestAmongRanksTakesTheBestStep) {
  best_is(1);
  job_.options.rollout_ahead = 1;
  const auto body = [&](int) {
    Trainer trainer(job_.model, Split{3, 1, 1}.applied_to(job_.options), job_.dataset);
    Callbacks callbacks = job_.callbacks;
    callbacks.on_save = [&](const Path&) {
      if (step_ == 3) trainer.request_finish();
    };
    const Outcome outcome = trainer.train(callbacks);
    EXPECT_EQ(outcome.step, 3);
    EXPECT_FALSE(outcome.stopped);
  };
  EXPECT_EQ(run_ranks(3, body), "");
  EXPECT_EQ(final_digest(), digest_at(1));
}

}  // namespace
}  // namespace zerodrift::test
