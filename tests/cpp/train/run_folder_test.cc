// What a new run or a resume does to the files that it finds.
#include "api/inspect.h"
#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// A finished run of five steps, with checkpoints after steps 2, 4 and 5.
class FinishedRun : public testing::Test {
 protected:
  FinishedRun() {
    job_.options.max_steps = 5;
    job_.options.max_completion_length = 5;
    job_.options.save_steps = 2;
    job_.train();
    record_ = job_.record();
  }

  // The same options, in a folder of its own.
  Job twin() const { return Job(job_.options); }

  Job job_;
  std::string record_;
};

Scores contrary_reward(const Rollout& rollout, int64_t step) {
  Scores scores = tiny_reward(rollout, step);
  for (auto& value : scores.rewards[0].values) value = -value.value();
  return scores;
}

TEST_F(FinishedRun, AnEarlierCheckpointRewindsTheLogsAndSetsWhatFollowedAside) {
  put_file(job_.folder / "metrics.jsonl",
           read_file(job_.folder / "metrics.jsonl") + R"({"step":6,)");
  job_.resume(job_.folder / "checkpoint-2");
  EXPECT_EQ(job_.record(), record_);
  EXPECT_EQ(list_folder(job_.folder / "superseded-1"),
            (Names{"checkpoint-4", "checkpoint-5", "experts.jsonl", "final", "metrics.jsonl",
                   "rollouts.jsonl", "run.json"}));
  EXPECT_EQ(verify_run({job_.folder / "superseded-1"}), 5);
}

TEST_F(FinishedRun, WhatWasSetAsideResumesWithItsOwnLogsHoweverFarAnotherBranchWent) {
  for (const int64_t stop : {3, 5}) {
    job_.callbacks.reward = contrary_reward;
    job_.options.stop_after_steps = stop;
    job_.resume(job_.folder / "checkpoint-2");
    job_.callbacks.reward = tiny_reward;
    job_.options.stop_after_steps.reset();
    job_.resume(job_.folder / "superseded-1/checkpoint-4");
    EXPECT_EQ(job_.record(), record_) << stop;
    EXPECT_FALSE(fs::exists(job_.folder / "checkpoint-3"));
  }
  EXPECT_TRUE(fs::exists(job_.folder / "superseded-2/checkpoint-3"));
}

TEST_F(FinishedRun, ACopyOfItsCheckpointIsAsGoodAsTheOriginal) {
  const TempFolder backup(job_.folder / "checkpoint-4");
  job_.resume(backup.path());
  EXPECT_EQ(job_.record(), record_);
  EXPECT_TRUE(fs::exists(job_.folder / "checkpoint-2"));
}

TEST_F(FinishedRun, ItsCheckpointBringsTheLogsAlongIntoAnotherFolder) {
  const Job second = twin();
  second.resume(job_.folder / "checkpoint-2");
  EXPECT_EQ(second.record(), record_);
  EXPECT_EQ(job_.record(), record_);
}

TEST_F(FinishedRun, ItsCheckpointAloneResumesAndSaysThatTheLogsAreMissing) {
  const Job second = twin();
  fs::copy(job_.folder / "checkpoint-2", second.folder / "checkpoint-2");
  EXPECT_EQ(second.resume().step, 5);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "missing or cut short", second.notices);
}

TEST_F(FinishedRun, AnotherRunsCheckpointThatWasCopiedInChangesNothing) {
  for (const bool same_options : {false, true}) {
    Job other = twin();
    other.options.seed += same_options ? 0 : 1;
    other.options.stop_after_steps = 3;
    other.callbacks.reward = contrary_reward;
    other.train();
    fs::remove_all(job_.folder / "checkpoint-3");
    fs::copy(other.folder / "checkpoint-3", job_.folder / "checkpoint-3");
    other.options.output_dir = job_.folder.path();
    expect_error([&] { other.resume(job_.folder / "checkpoint-3"); }, {"another run"});
    other.options.overwrite_output_dir = true;
    expect_error([&] { other.resume(job_.folder / "checkpoint-3"); }, {"the checkpoint to resume"});
    EXPECT_EQ(job_.record(), record_);
  }
}

TEST_F(FinishedRun, ItsCheckpointAmongAnothersFilesReplacesNoneOfThem) {
  for (const std::string name : {"metrics.jsonl", "run.json", "checkpoint-1/a.bin"}) {
    const Job second = twin();
    fs::copy(job_.folder / "checkpoint-2", second.folder / "checkpoint-2");
    put_file(second.folder / name, "{}\n");
    expect_error([&] { second.resume(); }, {"writes: " + name.substr(0, name.find('/')) + ";"});
    EXPECT_EQ(read_file(second.folder / name), "{}\n");
  }
}

TEST_F(FinishedRun, ItsCheckpointSetsAsideTheLogsOfATwinThatWentAnotherWay) {
  Job second = twin();
  second.options.stop_after_steps = 3;
  second.callbacks.reward = contrary_reward;
  second.train();
  for (const char* name : {"checkpoint-2", "checkpoint-3"}) fs::remove_all(second.folder / name);
  const std::string rollouts = read_file(second.folder / "rollouts.jsonl");
  second.options.stop_after_steps.reset();
  second.callbacks.reward = tiny_reward;
  second.resume(job_.folder / "checkpoint-2");
  EXPECT_EQ(second.record(), record_);
  EXPECT_EQ(read_file(second.folder / "superseded-1/rollouts.jsonl"), rollouts);
}

TEST_F(FinishedRun, ResumedWithNoStepLeftKeepsWhatTheUserAddedToItsModel) {
  put_file(job_.folder / "final/README.md", "a model card");
  job_.resume();
  EXPECT_EQ(job_.record(), record_);
  EXPECT_EQ(read_file(job_.folder / "final/README.md"), "a model card");
}

TEST_F(FinishedRun, OnceExtendedItHasNoFinalModelUntilItEndsAgain) {
  job_.options.max_steps = 7;
  job_.options.stop_after_steps = 6;
  EXPECT_TRUE(job_.resume().stopped);
  EXPECT_FALSE(fs::exists(job_.folder / "final"));
  EXPECT_TRUE(fs::exists(job_.folder / "superseded-1/final/model.safetensors"));
}

TEST_F(FinishedRun, IsReplacedOnlyOnRequestAndNothingElseIs) {
  job_.resume(job_.folder / "checkpoint-4");
  put_file(job_.folder / "notes.txt", "the user's own");
  job_.options.max_steps = 2;
  expect_error([&] { job_.train(); }, {"resume_from_checkpoint", "overwrite_output_dir"});
  EXPECT_EQ(job_.record(), record_);

  job_.options.overwrite_output_dir = true;
  job_.train();
  const Job fresh = twin();
  fresh.train();
  EXPECT_EQ(job_.record(), fresh.record());
  EXPECT_EQ(list_folder(job_.folder.path()),
            (Names{".lock", "checkpoint-2", "experts.jsonl", "final", "metrics.jsonl", "notes.txt",
                   "rollouts.jsonl", "run.json"}));
}

TEST_F(FinishedRun, IsNotReplacedByARunThatTrainsItsModel) {
  Job next(job_.options, job_.folder / "final");
  next.options.stop_after_steps = 1;
  next.train();
  next.options.output_dir = job_.folder.path();
  next.options.overwrite_output_dir = true;
  expect_error([&] { next.train(); }, {"the model being trained"});
  expect_error([&] { next.resume(next.folder / "checkpoint-1"); }, {"the model being trained"});
  EXPECT_EQ(job_.record(), record_);
}

TEST(NewRun, NeverReplacesFilesThatOnlyShareANameWithItsOwn) {
  for (const std::string name :
       {"eval.jsonl", "run.json", "final/notes.txt", "checkpoint-500/a.bin"}) {
    Job job;
    job.options.overwrite_output_dir = true;
    put_file(job.folder / name, "{}");
    expect_error([&] { job.train(); }, {name.substr(0, name.find('/')), "no zerodrift run"});
    EXPECT_EQ(read_file(job.folder / name), "{}");
  }
}

TEST(NewRun, IsRefusedAFolderThatAnotherIsUsing) {
  Job job;
  job.callbacks.on_start = [&](int64_t) { expect_error([&] { job.resume(); }, {"another run"}); };
  EXPECT_EQ(job.train().step, 3);
}

}  // namespace
}  // namespace zerodrift::test
