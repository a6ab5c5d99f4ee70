// Supervised training has one answer: under any layout, on any ranks, and across a resume.
#include <gtest/gtest.h>

#include "executor/cluster.h"

namespace zerodrift::test {
namespace {

struct Recipe {
  const char* name;
  const char* architecture;
  const char* dtype;
  bool adapted;
  const char* loss_type;
  bool packed;
};

// Each pair of a model's kind, a dtype, full training or LoRA, and packs or none occurs. Llama's
// head is tied.
const std::array<Recipe, 7> kRecipes = {
    {{"Moe", "qwen3_moe", "float32", false, "nll", false},
     {"MoeInPacks", "qwen3_moe", "float32", false, "nll", true},
     {"MoeLoraBfloat16", "mixtral", "bfloat16", true, "dft", false},
     {"Dense", "qwen3", "float32", false, "nll", false},
     {"DenseBfloat16InPacks", "llama", "bfloat16", false, "dft", true},
     {"DenseLoraInPacks", "qwen3", "float32", true, "nll", true},
     {"HybridInPacks", "qwen3_5_moe_text", "float32", false, "nll", true}}};

class Supervised : public testing::TestWithParam<size_t> {
 protected:
  static const Recipe& recipe() { return kRecipes[GetParam()]; }
  static Path model() { return tiny_model(recipe().architecture); }
  static bool is_moe() { return Model::read(model()).spec().experts() > 0; }

  static Options options(int64_t pack_tokens) {
    Options options = with_adapters(supervised_options(), recipe().adapted);
    options.dtype = recipe().dtype;
    options.loss_type = recipe().loss_type;
    options.router_aux_loss_coef = is_moe() ? 0.05 : 0;
    options.save_steps = 0;
    if (recipe().packed) options.pack_tokens = pack_tokens;
    return options;
  }

  // The first step's packs are of 3, 2 and 1 examples, and two of them pass a chain of 256 rows.
  static Trace run(const WorkLimits& limits, const char* device = "cpu", int threads = 1) {
    Rig rig(model(), options(100), make_device(device, threads));
    rig.options.max_steps = 2;
    rig.options.prompts_per_step = 6;
    rig.options.shuffle_dataset = false;
    rig.limits = limits;
    return rig.train(tiny_examples({3, 70, 200, 2, 270, 33, 64, 5}));
  }

  static WorkCounts expect_as(const Trace& expected, const Trace& actual) {
    EXPECT_EQ(actual.digests, expected.digests);
    EXPECT_EQ(actual.metrics, expected.metrics);
    return actual.work;
  }
};

TEST_P(Supervised, ThreadsDevicesSplitsAndRecomputationChangeNoBit) {
  const Trace whole = run(kRoomy);
  EXPECT_NE(whole.digests[0], whole.digests[1]);
  EXPECT_EQ(whole.work.chunks, 2);
  EXPECT_EQ(whole.metrics[0].find("aux_loss") != std::string::npos, is_moe());
  expect_as(whole, run(kRoomy, "reference"));

  WorkLimits limits = kRoomy;
  limits.merged_packs = 1;
  EXPECT_EQ(expect_as(whole, run(limits, "cpu", 3)).micro_batches, recipe().packed ? 3 + 1 : 6 + 2);
  limits = kRoomy;
  limits.chunk_rows = 96;
  limits.head_rows = 37;
  EXPECT_GT(expect_as(whole, run(limits)).splits_in_completions, 0);

  const WorkCounts finest = expect_as(whole, run({.head_rows = 5}, "cpu", 2));
  EXPECT_GT(finest.splits_in_prompts, 0);
  EXPECT_GT(finest.recomputed_layers, 0);
}

TEST_P(Supervised, RanksChangeNoBit) {
  const Job alone(options(20), model());
  alone.train();
  // The last step has two examples, so some ranks get none.
  for (const Split& split : {Split{3}, Split{4, is_moe() ? 2 : 1}}) {
    Job job(alone.options, model());
    if (split.ranks == 4) job.options.micro_batch_tokens = 32;
    job.options.gradient_checkpointing = split.ranks == 4;
    train_on(split, job);
    EXPECT_EQ(portable_record(job), portable_record(alone)) << split.name();
  }
}

// With three steps to an epoch, the stops fall inside it, on its end and inside the next.
TEST_P(Supervised, StoppedAfterEachStepOnOtherRanksEqualsTheUnbrokenRun) {
  Job unbroken(options(20), model());
  unbroken.options.max_steps = 5;
  unbroken.options.lr_scheduler_type = "linear";
  unbroken.train();
  Job job(unbroken.options, model());
  for (int step = 1; step <= 5; ++step) {
    job.options.stop_after_steps = step;
    EXPECT_EQ(train_on({step == 2 ? 2 : 1}, job, step > 1).step, step);
  }
  EXPECT_EQ(portable_record(job), portable_record(unbroken));
}

INSTANTIATE_TEST_SUITE_P(Recipes, Supervised, testing::Range(size_t{0}, kRecipes.size()),
                         [](const auto& one) { return kRecipes[one.param].name; });

}  // namespace
}  // namespace zerodrift::test
