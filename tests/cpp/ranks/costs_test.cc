// What ranks hold and what they send, against the plan and the formulas of docs/ranks.md.
#include <gtest/gtest.h>

#include <set>

#include "api/policy_state.h"
#include "ranks/cluster.h"
#include "rollout/data_order.h"
#include "train/stepper.h"

namespace zerodrift::test {
namespace {

// Makes one update as a Trainer would, but with the device in reach. Returns the digest.
std::string step_within_plan(const Path& model, const Options& options, const Dataset& dataset) {
  const std::shared_ptr<Communicator> ranks = world();
  const int rank = ranks->rank();
  Engine engine(model, options);
  DataOrder data(dataset.prompts, options);
  const RankLayout layout(engine.model, options, ranks->size());
  const MemoryPlan plan = engine.planner.training(
      options, training_workload(options, data.longest_prompt()), layout, rank);
  engine.load(options, true,
              {[&](ParameterId id) { return layout.owner(id) == rank; },
               [&](ParameterId id) { return layout.keeps(rank, id); }});
  zerodrift::Job job(ranks, layout, *engine.store, options, plan.limits, {});
  job.command.together("step", [&] {
    const StopFlag never;
    job.director.begin_run({});
    Stepper({*engine.store, options, plan.limits, nullptr, never, &job.director},
            {[&](int64_t batch) { return data.batch(batch); }, tiny_reward},
            RunLength({{0, options.max_steps}}))
        .step();
    return Bytes();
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

}  // namespace
}  // namespace zerodrift::test
