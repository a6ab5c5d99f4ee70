// Each learner writes its own share of a checkpoint's weights.
#include <gtest/gtest.h>

#include "executor/cluster.h"
#include "io/safetensors.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

std::string shard_name(int64_t rank, int64_t learners) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", rank + 1, learners);
}

void expect_the_model_of_one_process(const Path& model) {
  Job alone(tiny_options(), model);
  alone.options.stop_after_steps = 1;
  const Job many(alone.options, model);
  const std::string digest = alone.train().weights_digest;
  train_on({5, 2, 1}, many);
  const Path checkpoint = many.folder / "checkpoint-1";
  for (int64_t rank = 0; rank < 4; ++rank) {
    EXPECT_TRUE(std::filesystem::exists(checkpoint / shard_name(rank, 4))) << rank;
  }
  const Policy loaded(checkpoint);
  EXPECT_EQ(loaded.weights_digest(), digest);
  loaded.save(many.folder / "joined");
  EXPECT_EQ(file_digest(many.folder / "joined" / "model.safetensors"),
            file_digest(alone.folder / "checkpoint-1" / "model.safetensors"));
}

// Some families store all of a layer's experts in one tensor, which then has several owners.
TEST(RanksCheckpoint, IsAnOrdinaryModelInEveryArchitecture) {
  for (const char* architecture : kArchitectures) {
    SCOPED_TRACE(architecture);
    expect_the_model_of_one_process(tiny_model(architecture));
  }
}

TEST(RanksCheckpoint, TakesLargeParametersAPieceAtATime) {
  static_assert(int64_t{64} * 16400 > kPieceElements);
  expect_the_model_of_one_process(
      tiny_model("gpt_oss", R"({"hidden_size": 64, "intermediate_size": 16400, "layer_types": null,
          "num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1})"));
}

TEST(RanksCheckpoint, WithADamagedShardIsRefused) {
  Job job;
  job.options.stop_after_steps = 1;
  train_on({2}, job);
  const Path shard = job.folder / "checkpoint-1" / shard_name(1, 2);
  std::string bytes = read_file(shard);
  bytes.back() ^= 1;
  write_file(shard, bytes);
  job.options.stop_after_steps.reset();
  expect_error([&] { job.resume(job.folder / "checkpoint-1"); }, {shard_name(1, 2)});
}

// A folder takes the name of rank 1's shard just before the order to write reaches that rank.
TEST(RanksCheckpoint, ThatOneLearnerCannotWriteLeavesNoneWaiting) {
  Job job(tiny_options(), tiny_model("gpt_oss"));
  job.options.save_steps = 1;
  const auto tampering = [&](const Exchange& call, const auto& deliver) {
    deliver();
    if (call.rank != 1 || !std::filesystem::exists(job.folder / "checkpoint-1")) return;
    std::error_code not_yet;
    std::filesystem::create_directory(job.folder / ".staging" / shard_name(1, 3), not_yet);
  };
  const auto body = [&](int) {
    Trainer trainer(job.model, Split{3, 3}.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, {shard_name(1, 3)});
  };
  EXPECT_EQ(run_ranks(3, body, tampering), "");
  EXPECT_FALSE(std::filesystem::exists(job.folder / "checkpoint-2"));
  EXPECT_EQ(job.resume().weights_digest, Job(job.options, job.model).train().weights_digest);
}

}  // namespace
}  // namespace zerodrift::test
