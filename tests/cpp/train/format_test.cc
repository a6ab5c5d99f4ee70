// Unless its test says otherwise, a stored run has made one of two updates on its first batch, and
// holds a second, scored batch. Their files are never written again: every release must open them
// as they are.
#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"
#include "support/hooks.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

namespace fs = std::filesystem;

class FormatOne : public testing::Test {
 protected:
  void expect_to_resume(const char* run, const char* digest) {
    fs::copy(stored_ / run, job_.folder.path(), fs::copy_options::recursive);
    std::vector<int64_t> rewarded;
    job_.callbacks.reward = [&](const Rollout& rollout, int64_t step) {
      rewarded.push_back(step);
      return tiny_reward(rollout, step);
    };
    EXPECT_EQ(job_.resume().weights_digest, digest);
    EXPECT_EQ(rewarded, std::vector<int64_t>{4});
    EXPECT_EQ(verify_run({job_.folder.path(), {}, job_.model}), 5);
  }

  const Path stored_ = Path(ZERODRIFT_SOURCE_DIR) / "tests/data/format-1";
  Job job_{{.max_steps = 5,
            .prompts_per_step = 2,
            .num_generations = 2,
            .max_completion_length = 3,
            .beta = 0.1,
            .learning_rate = 1e-2,
            .rollout_interval = 2,
            .rollout_ahead = 1,
            .threads = 1},
           stored_ / "model"};
};

TEST_F(FormatOne, ResumesWithItsRolloutsInFlightToThePinnedDigest) {
  expect_to_resume("run", "e815879dfc4ffd1b33f33ba86ca687fd");
}

TEST_F(FormatOne, AsTwoRanksWroteItResumesToTheSameDigest) {
  expect_to_resume("two-ranks", "e815879dfc4ffd1b33f33ba86ca687fd");
}

TEST_F(FormatOne, WithAShardOfWeightsFromEachRankResumesToTheSameDigest) {
  expect_to_resume("../format-1-shards", "e815879dfc4ffd1b33f33ba86ca687fd");
}

TEST_F(FormatOne, ResumesUnderAnyLayoutToTheSameDigest) {
  for (const char* run : {"run", "two-ranks", "../format-1-shards"}) {
    for (const Split& split : {Split{3, 3}, Split{4, 1, 2, 2}}) {
      const Job job(job_.options, job_.model);
      fs::copy(stored_ / run, job.folder.path(), fs::copy_options::recursive);
      EXPECT_EQ(train_on(split, job, true).weights_digest, "e815879dfc4ffd1b33f33ba86ca687fd")
          << run << " on " << split.name();
    }
  }
}

TEST_F(FormatOne, WithAdaptersResumesToThePinnedDigest) {
  job_.options.lora_r = 2;
  expect_to_resume("adapters", "3697efede69585a4da41bede1b048479");
}

TEST_F(FormatOne, WithAdaptersOnAnNf4BaseResumesToThePinnedDigest) {
  job_.options.lora_r = 2;
  job_.options.quantize_base = "nf4";
  expect_to_resume("../format-1-nf4", "868f4e88474177e75a0066169fc237b5");
}

// It has made three updates, so the reference and the entropy coefficient have both moved.
TEST_F(FormatOne, WithAMovingReferenceAndAdaptiveEntropyResumesToThePinnedDigest) {
  job_.options.multi_objective_aggregation = "normalize_then_sum";
  job_.options.use_adaptive_entropy = job_.options.sync_ref_model = true;
  job_.options.entropy_target = 100;
  job_.options.ref_model_sync_steps = 2;
  fs::copy(stored_ / "../format-1-objectives", job_.folder.path(), fs::copy_options::recursive);
  EXPECT_EQ(job_.resume().weights_digest, "a5f26b0bb1cc14adf1c0955d67775ca4");
  EXPECT_EQ(verify_run({job_.folder.path(), {}, job_.model}), 5);
}

// It has made three updates, so select_prompts has a history that is in no batch in flight.
TEST_F(FormatOne, WithHooksDynamicSamplingAndStopStringsResumesToThePinnedDigest) {
  job_.options.max_steps = 7;
  job_.options.dynamic_sampling = true;
  job_.options.stop_strings = {"ab"};
  for (int32_t token = 0; token < 30; ++token)
    job_.options.token_texts[token] = token % 2 == 0 ? "a" : "b";
  job_.callbacks.reward = patchy_reward;
  job_.callbacks.hooks = {tiny_select_prompts(), tiny_advantage_func(), tiny_loss_func()};
  fs::copy(stored_ / "../format-1-hooks", job_.folder.path(), fs::copy_options::recursive);
  EXPECT_EQ(job_.resume().weights_digest, "3db4dbe7a70a4d584e46bcbb6a27b0ed");
  EXPECT_EQ(verify_run({job_.folder.path(), {}, job_.model}), 7);
}

// It is a fork of the stored GRPO run, and has made one update on packs of examples.
TEST_F(FormatOne, ASupervisedForkResumesToThePinnedDigest) {
  Job job({.max_steps = 4,
           .prompts_per_step = 3,
           .loss_type = "nll",
           .router_aux_loss_coef = 0.1,
           .learning_rate = 1e-2,
           .threads = 1,
           .pack_tokens = 8,
           .fork_from = "/proc/self/cwd/tests/data/format-1/run/checkpoint-1"},
          job_.model);
  job.dataset = tiny_examples({3, 5, 9, 4, 6});
  const Path stored = stored_ / "../format-1-supervised";
  fs::copy(stored, job.folder.path(), fs::copy_options::recursive);
  EXPECT_EQ(job.resume().weights_digest, "9289ba446f7e58335a5f1bd3b1f314b1");
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model, stored / "checkpoint-1"}), 3);
  EXPECT_EQ(diff_runs(stored_ / "run", job.folder.path())["what"], "fork");
}

TEST_F(FormatOne, ALaterFormatIsRefusedAsSuchAndNotAsDamage) {
  fs::copy(stored_ / "run", job_.folder.path(), fs::copy_options::recursive);
  for (const char* name : {"run.json", "checkpoint-1/state.json"}) {
    put_file(job_.folder / name, R"({"format_version": 999})");
  }
  expect_error([&] { job_.resume(); }, {"format_version 999", "release that wrote it"});
  expect_error([&] { verify_run({job_.folder.path()}); }, {"format_version 999"});
}

TEST_F(FormatOne, OtherNumericsAreComparedButNotReplayed) {
  fs::copy(stored_ / "run", job_.folder.path(), fs::copy_options::recursive);
  Json record = read_json(job_.folder / "run.json");
  record["numerics_version"] = 999;
  put_file(job_.folder / "run.json", record.dump());
  EXPECT_EQ(diff_runs(job_.folder.path(), stored_ / "run")["steps_compared"], 1);
  expect_error([&] { verify_run({job_.folder.path(), {}, job_.model}); },
               {"numerics_version 999", "release that wrote it"});
}

}  // namespace
}  // namespace zerodrift::test
