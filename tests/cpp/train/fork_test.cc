// fork_from: a new run from a checkpoint's weights and moments.
#include <gmock/gmock.h>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// Every step trains on all the examples at one rate, so a fork's steps are its parent's next ones.
Options repeating_steps(bool adapted = false) {
  Options options = with_adapters(supervised_options(), adapted);
  options.max_steps = 4;
  options.prompts_per_step = 10;
  options.shuffle_dataset = false;
  options.save_steps = 1;
  return options;
}

Options forked(Options options, const Path& checkpoint, int64_t steps) {
  options.fork_from = checkpoint;
  options.max_steps = steps;
  return options;
}

class Fork : public testing::Test {
 protected:
  Job parent_{repeating_steps()};
  const std::string digest_ = parent_.train().weights_digest;
  const Path origin_ = parent_.folder / "checkpoint-2";
};

TEST_F(Fork, KeepsTheMomentsAndAdamsStepWhereTheWeightsAloneDoNot) {
  EXPECT_EQ(Job(forked(parent_.options, origin_, 2)).train().weights_digest, digest_);
  Job weights_alone(parent_.options, origin_);
  weights_alone.options.max_steps = 2;
  EXPECT_NE(weights_alone.train().weights_digest, digest_);
}

TEST_F(Fork, OfAForkAndOnOtherRanksGoesOnAlike) {
  const Job child(forked(parent_.options, origin_, 1));
  train_on({2, 2}, child);
  const Job grandchild(forked(parent_.options, child.folder / "checkpoint-1", 1));
  EXPECT_EQ(train_on({3}, grandchild).weights_digest, digest_);
  EXPECT_EQ(read_json(grandchild.folder / "run.json")["parent"]["optimizer_steps"], 3);
}

TEST(ForkOfAdapters, KeepsTheirMoments) {
  const Job parent(repeating_steps(true));
  const std::string digest = parent.train().weights_digest;
  const Job child(forked(parent.options, parent.folder / "checkpoint-2", 2));
  EXPECT_EQ(child.train().weights_digest, digest);
  EXPECT_EQ(verify_run({child.folder.path()}), 2);
  expect_error([&] { Job(forked(repeating_steps(), parent.folder / "checkpoint-2", 2)).train(); },
               {"cannot fork from", "the same adapters"});
}

TEST_F(Fork, RecordsItsParentAndCountsStepsFromOneAgain) {
  const Job child(forked(parent_.options, origin_, 2));
  child.train();
  const Json expected = {{"checkpoint", origin_.string()},
                         {"step", 2},
                         {"weights_digest", parent_.column("metrics.jsonl", "weights_digest")[1]},
                         {"optimizer_steps", 2}};
  EXPECT_EQ(read_json(child.folder / "run.json")["parent"], expected);
  EXPECT_EQ(child.column("metrics.jsonl", "policy_version").dump(), "[1,2]");
  EXPECT_THAT(child.notices, testing::HasSubstr("Forked from " + origin_.string()));
}

// The reference is the model that the fork is given, and moves from there.
TEST_F(Fork, IntoGrpoVerifiesAndResumesOnceItsParentIsGone) {
  Options options = forked(tiny_options(), origin_, 3);
  options.beta = 0.1;
  options.sync_ref_model = true;
  options.ref_model_sync_steps = 2;
  options.save_steps = 1;
  const Job unbroken(options);
  unbroken.train();
  EXPECT_GT(unbroken.column("metrics.jsonl", "kl")[0], 0);
  EXPECT_EQ(verify_run({unbroken.folder.path()}), 3);
  const Job from_its_own_model(options, origin_);
  from_its_own_model.train();
  EXPECT_EQ(from_its_own_model.column("metrics.jsonl", "kl")[0], 0);

  Job job(options);
  job.options.stop_after_steps = 1;
  job.train();
  std::filesystem::remove_all(origin_);
  job.options.stop_after_steps.reset();
  job.resume();
  EXPECT_EQ(job.record(), unbroken.record());
  EXPECT_EQ(verify_run({job.folder.path(), {}, {}, job.folder / "checkpoint-1"}), 2);
  expect_error([&] { verify_run({job.folder.path()}); }, {"forked from", "which is gone"});
  std::filesystem::rename(parent_.folder / "checkpoint-3", origin_);
  expect_error([&] { verify_run({job.folder.path()}); }, {"forked from weights", "now has"});
}

TEST_F(Fork, DiffKnowsItsParentAndComparesItWithItsSiblings) {
  const Job child(forked(parent_.options, origin_, 2));
  child.train();
  const Json result = diff_runs(parent_.folder.path(), child.folder.path());
  EXPECT_EQ(result["what"], "fork");
  EXPECT_EQ(result["detail"], "the second run is a fork of the first at its step 2");
  EXPECT_TRUE(result["tensors"].empty());
  EXPECT_EQ(diff_runs(child.folder.path(), parent_.folder.path())["detail"],
            "the first run is a fork of the second at its step 2");

  Job sibling(child.options);
  sibling.options.lr_scheduler_type = "linear";
  sibling.train();
  EXPECT_EQ(diff_runs(child.folder.path(), sibling.folder.path())["step"], 2);
  const Job cousin(forked(parent_.options, parent_.folder / "checkpoint-1", 2));
  cousin.train();
  EXPECT_EQ(diff_runs(child.folder.path(), cousin.folder.path())["detail"],
            "the runs began from different weights");
}

TEST_F(Fork, RefusesWhatIsNoSoundCheckpointOfTheSameModel) {
  const auto from = [&](const Path& checkpoint, bool adapted = false,
                        const char* model = "qwen3_moe") {
    return [=] { Job(forked(repeating_steps(adapted), checkpoint, 1), tiny_model(model)).train(); };
  };
  expect_error(from(parent_.folder / "checkpoint-9"), {"no checkpoint folder", "checkpoint-9"});
  expect_error(from(parent_.folder.path()), {"fork_from", "no checkpoint", "checkpoint-4"});
  expect_error(from(parent_.folder / "final"), {"fork_from", "give them as the model"});
  expect_error(from(origin_, false, "olmoe"), {"cannot fork from", "the same model", "model_type"});
  expect_error(from(origin_, true), {"cannot fork from", "the same adapters"});
  flip_bit(origin_ / "optimizer.safetensors", -1);
  expect_error(from(origin_), {"optimizer.safetensors fails its checksum"});
}

TEST_F(Fork, NeverOverwritesItsParent) {
  parent_.options.fork_from = origin_;
  parent_.options.overwrite_output_dir = true;
  expect_error([&] { parent_.train(); }, {"would delete", "the checkpoint to fork from"});
  EXPECT_TRUE(std::filesystem::exists(origin_ / "state.json"));
}

}  // namespace
}  // namespace zerodrift::test
