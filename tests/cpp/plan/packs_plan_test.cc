// The plan against the bytes that a run really holds, with packs and with examples.
#include <gtest/gtest.h>

#include "api/inspect.h"
#include "plan/planner.h"
#include "support/dice.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

Path padless_model(const char* architecture) {
  return tiny_model(architecture, R"({"hidden_size": 48, "intermediate_size": 80, "head_dim": 16,
      "vocab_size": 500})");
}

// An update's lengths for each way to take much memory: all as long as can be, all short, so that a
// pack has most sequences, and short ones that a long one closes. Then random ones.
std::vector<int64_t> extreme_lengths(Dice& dice, const Options& options, int64_t shortest,
                                     int64_t longest) {
  const int64_t count = options.prompts_per_step;
  std::vector<int64_t> lengths(count, longest);
  lengths.resize(3 * count - 1, shortest);
  lengths.push_back(longest);
  while (std::ssize(lengths) < 4 * count) lengths.push_back(dice.between(shortest, longest));
  return lengths;
}

struct Peaks {
  int64_t planned = 0;
  int64_t measured = 0;
};

Peaks peaks_of(const Path& model, Options options, const Dataset& dataset, int64_t longest) {
  options.shuffle_dataset = false;
  options.max_steps = std::ssize(dataset.prompts) / options.prompts_per_step +
                      std::ssize(dataset.examples) / options.prompts_per_step;
  Rig rig(model, options);
  const MemoryPlan plan = Planner(rig.model, *rig.device, options)
                              .training(options, training_workload(options, longest));
  rig.limits = plan.limits;
  rig.train(dataset);
  return {plan.tensor_peak, rig.device->memory_use().peak};
}

Options with_random_layout(Dice& dice, Options options, const std::string& architecture) {
  options.prompts_per_step = dice.pick({2, 5, 9});
  options.dtype = dice.pick({"float32", "bfloat16"});
  if (has_balance_loss(architecture)) options.router_aux_loss_coef = dice.pick({0.0, 0.1});
  options.micro_batch_tokens = dice.pick<std::optional<int64_t>>({{}, {}, 32, 100, 300});
  options.gradient_checkpointing = dice.flip();
  return with_adapters(options, dice.pick({false, false, true}));
}

TEST(PlanWithPacks, BoundsTheMeasuredPeakOfSupervisedTraining) {
  for (int64_t seed = 0; seed < 36; ++seed) {
    Dice dice(seed);
    const char* architecture = kArchitectures[seed % kArchitectures.size()];
    Options options = with_random_layout(dice, supervised_options(), architecture);
    options.pack_tokens = dice.pick<std::optional<int64_t>>({{}, 8, 70, 300});
    const int64_t longest = dice.pick({2, 20, 66, 130});
    Dataset dataset =
        tiny_examples(extreme_lengths(dice, options, std::min<int64_t>(3, longest), longest));
    for (int64_t row = 0; row < options.prompts_per_step; ++row) {
      dataset.examples[row].is_label.assign(longest, true);
    }
    const auto [planned, measured] =
        peaks_of(padless_model(architecture), options, dataset, longest);
    EXPECT_LE(measured, planned) << "seed " << seed;
    EXPECT_LE(planned, measured + measured / 2) << "seed " << seed;
  }
}

TEST(PlanWithPacks, BoundsTheMeasuredPeakOfGrpo) {
  for (int64_t seed = 0; seed < 18; ++seed) {
    Dice dice(seed);
    const char* architecture = kArchitectures[seed % kArchitectures.size()];
    Options options = with_random_layout(dice, tiny_options(), architecture);
    options.ignore_eos = true;
    options.max_completion_length = dice.pick({1, 4, 12});
    options.pack_tokens = dice.pick({8, 70, 300});
    const int64_t longest = dice.pick({1, 20, 63});
    const Dataset dataset = tiny_dataset(extreme_lengths(dice, options, 1, longest));
    const auto [planned, measured] =
        peaks_of(padless_model(architecture), options, dataset, longest);
    EXPECT_LE(measured, planned) << "seed " << seed;
    EXPECT_LE(planned, measured + measured / 2) << "seed " << seed;
  }
}

TEST(PlanOfExamples, HasNoKvCache) {
  const Json plan = describe_plan(tiny_model("llama"), supervised_options(), 100);
  EXPECT_EQ(plan["choices"]["kv_cache_tokens"], 0);
  EXPECT_GT(describe_plan(tiny_model("llama"), tiny_options(), 100)["choices"]["kv_cache_tokens"],
            0);
}

TEST(PlanOfDynamicSampling, HoldsEveryTryAsItWouldABatchSampledAhead) {
  const auto scratch = [](const Options& options) {
    const Rig rig(tiny_model("llama"), options);
    return Planner(rig.model, *rig.device, options)
        .training(options, training_workload(options, 100))
        .part("scratch");
  };
  Options dynamic = tiny_options();
  dynamic.dynamic_sampling = true;
  dynamic.dynamic_sampling_tries = 5;
  Options ahead = tiny_options();
  ahead.rollout_ahead = 4;
  EXPECT_GT(scratch(dynamic), scratch(tiny_options()));
  EXPECT_EQ(scratch(dynamic), scratch(ahead));
}

}  // namespace
}  // namespace zerodrift::test
