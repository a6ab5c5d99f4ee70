// What ranks hold and what they send, against the plan and docs/evidence/traffic.md.
#include <gtest/gtest.h>

#include <set>

#include "api/engine.h"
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

  // The plan allows for a full batch of arriving tensors, which would hide any fault in a model
  // too small to fill one.
  int64_t model_bytes = 0;
  for (const Parameter& parameter : engine.model.parameters()) model_bytes += 4 * parameter.size();
  const int64_t unused = kTransferBytes - model_bytes;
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

// Every token visits every expert, so that nothing is left to the router's choice.
TEST(RanksTraffic, FollowsTheFormulas) {
  constexpr int64_t kLayers = 2;
  constexpr int64_t kExperts = 4;
  constexpr int64_t kHidden = 19;
  constexpr int64_t kPrompt = 6;
  const Path folder =
      tiny_model("mixtral", R"({"num_local_experts": 4, "num_experts_per_tok": 4})");
  const Model model = Model::read(folder);
  int64_t experts = 0;
  int64_t others = 0;
  for (const Parameter& p : model.parameters()) (p.expert >= 0 ? experts : others) += p.size();
  const int64_t embedding = kTinyVocabulary * kHidden;
  const int64_t head = embedding + kHidden;

  for (const Split& split : {Split{2, 1, 0, 1}, Split{4, 2, 0, 2}, Split{6, 2, 2, 2},
                             Split{4, 2, 2, 1}, Split{8, 4, 4, 4}}) {
    SCOPED_TRACE(split.name());
    Job job(tiny_options(), folder);
    job.options.max_steps = 1;
    job.options.prompts_per_step = 4;
    job.options.ignore_eos = true;
    job.options.gradient_checkpointing = true;
    job.dataset = tiny_dataset({kPrompt, kPrompt, kPrompt, kPrompt});
    const RankLayout layout(model, split.applied_to(job.options), split.ranks);
    const int64_t learners = layout.learners().size();
    int64_t looked_up = 0;
    job.callbacks.reward = [&](const Rollout& rollout, int64_t step) {
      for (int64_t g = 0; g < std::ssize(rollout.groups); ++g) {
        const Group& group = rollout.groups[g];
        std::set<int32_t> distinct(group.prompt.begin(), group.prompt.end());
        for (const Completion& one : group.completions) {
          distinct.insert(one.tokens.begin(), one.tokens.end() - 1);
        }
        if (g % learners != layout.owner(model.embedding())) looked_up += std::ssize(distinct);
      }
      return tiny_reward(rollout, step);
    };
    Json metrics;
    job.callbacks.on_step = [&](const std::string& line) { metrics = Json::parse(line); };
    train_on(split, job);

    const int64_t team = layout.learner_parallel();
    const int64_t samplers = layout.samplers().size();
    const int64_t sampler_team = layout.sampler_parallel();
    const int64_t waves = job.options.prompts_per_step / learners;
    const int64_t gathered = (learners - 1) * others + (learners / team - 1) * experts;
    const bool separate = split.sampler_ranks > 0;
    const int64_t rows =
        job.options.prompts_per_step *
        (kPrompt + job.options.num_generations * (job.options.max_completion_length - 1));
    const int64_t trip = 4 * rows * kLayers * kExperts * kHidden;
    const auto sent = [&](const std::string& what) {
      return metrics.at("bytes_sent/" + what).get<int64_t>();
    };
    const int64_t reused = (learners - 1) * (waves * head + (waves - 1) * embedding);
    EXPECT_EQ(sent("weights"), separate ? 4 * (2 * waves * gathered - reused) : 0);
    EXPECT_EQ(sent("gradients"),
              4 * waves * ((learners - 1) * (others - embedding) + (learners - team) * experts) +
                  4 * looked_up * kHidden);
    EXPECT_EQ(sent("tokens"),
              6 * trip * (team - 1) / team + 2 * trip * (sampler_team - 1) / sampler_team);
    EXPECT_EQ(sent("publication"),
              4 * (separate ? samplers * others + samplers / sampler_team * experts : gathered));
  }
}

TEST(RanksTraffic, InBfloat16HalvesAllThatIsRoundedAndNoGradient) {
  const Path folder =
      tiny_model("mixtral", R"({"num_local_experts": 4, "num_experts_per_tok": 4})");
  const auto traffic = [&](const char* dtype) {
    Job job(tiny_options(), folder);
    job.options.max_steps = 1;
    job.options.ignore_eos = true;
    job.options.gradient_checkpointing = true;
    job.options.dtype = dtype;
    Json metrics;
    job.callbacks.on_step = [&](const std::string& line) { metrics = Json::parse(line); };
    train_on({4, 2, 2, 2}, job);
    return metrics;
  };
  const Json wide = traffic("float32");
  const Json narrow = traffic("bfloat16");
  // Of a row's eight trips, two carry gradients.
  EXPECT_EQ(8 * narrow["bytes_sent/tokens"].get<int64_t>(),
            5 * wide["bytes_sent/tokens"].get<int64_t>());
  int64_t saved = 0;
  const Model model = Model::read(folder);
  for (const Parameter& p : model.parameters()) {
    if (p.role == Role::kMatrix) saved += 2 * p.size() * (p.expert >= 0 ? 1 : 2);
  }
  EXPECT_EQ(narrow["bytes_sent/publication"],
            wide["bytes_sent/publication"].get<int64_t>() - saved);
  EXPECT_LT(narrow["bytes_sent/weights"], 0.6 * wide["bytes_sent/weights"].get<double>());
}

}  // namespace
}  // namespace zerodrift::test
