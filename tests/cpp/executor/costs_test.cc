// What ranks hold, against the plan.
#include <gtest/gtest.h>

#include "api/engine.h"
#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/steps.h"

namespace zerodrift::test {
namespace {

// Makes one update as a Trainer would, but with the device in reach. Returns the digest.
std::string step_within_plan(const Path& model, const Options& options, const Dataset& dataset) {
  const std::shared_ptr<Communicator> ranks = world();
  const int rank = ranks->rank();
  Engine engine(model, options, ranks);
  const auto data = make_training_data(dataset, options, engine.model);
  engine.plan_training(training_workload(options, data->longest()));
  engine.load();
  const RankLayout& layout = *engine.layout;
  const MemoryPlan& plan = engine.plan;
  Executor& executor = *engine.executor;
  executor.together("step", [&] {
    executor.begin_run(true);
    const Callbacks callbacks{tiny_reward};
    const auto source = data->make_source(executor, callbacks, options.max_steps, engine.stop);
    return TrainingLoop(executor, *source, options, RunLength({{0, options.max_steps}}))
        .step()
        .step;
  });

  // The plan allows for full batches of arriving tensors, which would hide any fault in a model
  // too small to fill one.
  int64_t model_bytes = 0;
  for (const Parameter& parameter : engine.model.parameters()) model_bytes += 4 * parameter.size();
  const int64_t unused = (plan.limits.overlaps_gradients ? 3 : 2) * (kTransferBytes - model_bytes);
  const int64_t bound = plan.tensor_peak - (layout.learns(rank) && unused > 0 ? unused : 0);
  EXPECT_LE(engine.device->memory_use().peak, bound) << "rank " << rank;
  return engine.store->digest().hex();
}

void expect_within_plan(const Path& model, const Options& options, const Dataset& dataset,
                        const std::vector<Split>& splits) {
  const std::string digest = Rig(model, options).train(dataset).digests.at(0);
  for (const Split& split : splits) {
    const auto body = [&](int) {
      SCOPED_TRACE(split.name());
      EXPECT_EQ(step_within_plan(model, split.applied_to(options), dataset), digest);
    };
    EXPECT_EQ(run_ranks(split.ranks, body), "") << split.name();
  }
}

TEST(RanksMemory, StaysWithinThePlanWhenAllTokensGoToOneRank) {
  Options options = tiny_options();
  options.max_steps = 1;
  options.prompts_per_step = 4;
  options.ignore_eos = true;
  options.beta = 0.1;
  const Dataset dataset = tiny_dataset({200, 200, 200, 200});
  expect_within_plan(lopsided_snowball(2), options, dataset, {{2}, {4, 2}});
  options.micro_batch_tokens = 96;
  options.gradient_checkpointing = true;
  options.dtype = "bfloat16";
  expect_within_plan(lopsided_snowball(1), options, dataset, {{4, 4}, {4, 2, 2, 2}});
}

TEST(RanksMemory, StaysWithinThePlanWithPacksOfGroupsOrOfExamples) {
  Options grpo = tiny_options();
  grpo.ignore_eos = true;
  for (Options options : {grpo, supervised_options()}) {
    options.max_steps = 1;
    options.prompts_per_step = 8;
    options.pack_tokens = 400;
    const std::vector<int64_t> lengths(8, 150);
    const Dataset dataset =
        options.loss_type == "nll" ? tiny_examples(lengths) : tiny_dataset(lengths);
    expect_within_plan(lopsided_snowball(2), options, dataset, {{2}, {4, 2}});
    options.micro_batch_tokens = 96;
    options.gradient_checkpointing = true;
    expect_within_plan(lopsided_snowball(1), options, dataset, {{2, 2}});
  }
}

TEST(RanksMemory, ScoringMoreGroupsThanAStepHasTakesNoMoreMemory) {
  Job job;
  job.options.pack_tokens = 1 << 20;
  const auto body = [&](int) {
    const Policy policy = Trainer(job.model, job.options, job.dataset).policy();
    const std::vector<Group> one =
        policy.generate(std::span(job.dataset.prompts).first(1), job.options).groups;
    const auto peak_of = [&](size_t groups) {
      policy.score(std::vector(groups, one[0]), job.options);
      return Engine::of(policy).device->memory_use().peak;
    };
    const int64_t few = peak_of(2);
    EXPECT_EQ(peak_of(60), few);
  };
  EXPECT_EQ(run_ranks(2, body), "");
}

// The experts are large enough for WholeChains.
TEST(RanksMemory, StaysWithinThePlanWhenSplitPacksHoldRowsBack) {
  Options options = supervised_options();
  options.max_steps = 1;
  options.pack_tokens = 200;
  options.micro_batch_tokens = 64;
  const Path model = tiny_model("mixtral", R"({"hidden_size": 520, "intermediate_size": 520,
      "num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2})");
  expect_within_plan(model, options, tiny_examples({330, 90, 150, 300}), {{2}, {4, 4}});
}

// Rank 1 has the least memory that will do, so rank 0 must do without too.
TEST(RanksMemory, GradientsOverlapOnlyWhereThereIsRoom) {
  Options options = tiny_options();
  options.max_steps = 1;
  options.threads = 1;
  const Path model = tiny_model("grug_moe");
  const auto plan_within = [&](int64_t bytes) {
    Options limited = options;
    limited.max_memory = bytes;
    return describe_plan(model, limited, 70, 2);
  };
  const int64_t least = plan_within(1)["peak_bytes"].get<int64_t>() + kMiB;
  EXPECT_EQ(plan_within(least)["choices"]["overlaps_gradients"], false);
  EXPECT_EQ(plan_within(2 * least)["choices"]["overlaps_gradients"], true);
  const std::string digest = Rig(model, options).train().digests.at(0);
  const auto body = [&](int rank) {
    Options own = options;
    own.max_memory = rank == 0 ? 2 * least : least;
    EXPECT_EQ(step_within_plan(model, own, tiny_dataset()), digest);
  };
  EXPECT_EQ(run_ranks(2, body), "");
}

// Its experts take 48 MiB, so publications and gradients travel in several batches.
TEST(RanksMemory, StaysWithinThePlanWhenTransfersTakeSeveralBatches) {
  Options options = tiny_options();
  options.max_steps = 1;
  options.prompts_per_step = 4;
  options.max_completion_length = 2;
  const Path model = tiny_model("mixtral", R"({"hidden_size": 256, "intermediate_size": 4096,
      "num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 4})");
  expect_within_plan(model, options, tiny_dataset({1, 2, 1, 2}), {{5, 1, 1}});
}

}  // namespace
}  // namespace zerodrift::test
