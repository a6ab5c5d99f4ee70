// Bounded memory, at the arena: the plan against the bytes that a run really holds.
#include "plan/planner.h"

#include <climits>
#include <thread>

#include "api/inspect.h"
#include "support/background.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/job.h"
#include "support/steps.h"

namespace zerodrift::test {
namespace {

// Unlike the tiny models' rows, these need no padding to be aligned.
constexpr const char* kWider = R"({"hidden_size": 48, "intermediate_size": 80, "head_dim": 16,
    "num_hidden_layers": 3, "vocab_size": 500})";

struct Measured {
  MemoryPlan plan;
  int64_t peak = 0;
  std::string digest;

  int64_t part(const std::string& name) const {
    return std::ranges::find(plan.parts, name, [](const auto& p) { return p.first; })->second;
  }
  int64_t activations() const {
    return peak - part("weights") - part("snapshots") - part("gradients") - part("moments");
  }
};

// Trains under the plan on a batch of the longest prompts and completions. Two shorter kinds can
// take more memory, and follow with `every_extreme`: prompts that all but fill their last page, and
// the longest groups that fill a head chunk exactly.
Measured measure(const Path& model, Options options, int64_t prompt_length,
                 bool every_extreme = false) {
  options.ignore_eos = true;
  options.shuffle_dataset = false;
  options.max_steps = (every_extreme ? 2 : 1) * options.rollout_slices;
  Rig rig(model, options);
  const MemoryPlan plan = Planner(rig.model, *rig.device, options)
                              .training(options, training_workload(options, prompt_length));
  plan.enforce(*rig.device);
  rig.limits = plan.limits;
  const int64_t rows = options.prompts_per_step * options.rollout_slices;
  std::vector<int64_t> lengths(rows, prompt_length);
  const int64_t unfilled = prompt_length / kPageSize * kPageSize - 1;
  lengths.resize(2 * rows, unfilled > 0 ? unfilled : prompt_length);
  const Trace trace = rig.train(tiny_dataset(lengths));
  for (int64_t groups = 1; every_extreme && groups <= options.prompts_per_step; ++groups) {
    const int64_t filling = plan.limits.head_rows / (groups * options.num_generations);
    if (filling == 0 || filling >= options.max_completion_length) continue;
    rig.options.max_completion_length = filling;
    rig.options.max_steps = 1;
    rig.train(tiny_dataset(lengths));
    break;
  }
  return {plan, rig.device->memory_use().peak, trace.digests.back()};
}

TEST(Plan, BoundsTheMeasuredPeakWithinATenthOverModelsLengthsAndLimits) {
  for (int64_t seed = 0; seed < 90; ++seed) {
    Dice dice(seed);
    const char* architecture = kArchitectures[seed % kArchitectures.size()];
    Options options = tiny_options();
    options.prompts_per_step = dice.between(1, 3);
    options.rollout_slices = dice.pick({1, 1, 2});
    options.num_generations = dice.between(2, 5);
    options.max_completion_length = dice.pick({1, 8, 33, 70});
    options.dtype = dice.pick({"float32", "bfloat16"});
    if (options.dtype == "bfloat16" && seed % 5 < 2) options.arithmetic = "hopper";
    options.beta = dice.pick({0.0, 0.0, 0.1});
    options.sync_ref_model = options.beta != 0 && seed % 2 == 0;
    options.ref_model_sync_steps = 1;
    options.top_entropy_quantile = seed % 5 == 0 ? 0.2 : 1;
    options.importance_sampling_level = dice.pick({"token", "token", "sequence"});
    if (has_balance_loss(architecture)) options.router_aux_loss_coef = dice.pick({0.0, 0.1});
    options.micro_batch_tokens = dice.pick<std::optional<int64_t>>({{}, {}, 32, 100, 300});
    options.max_running_sequences = dice.pick<std::optional<int64_t>>({{}, {}, 1, 4});
    options.gradient_checkpointing = dice.flip();
    const int64_t prompt = dice.pick({1, 20, 64, 150});
    const Measured run =
        measure(tiny_model(architecture, seed % 4 == 3 ? "{}" : kWider), options, prompt, true);
    const WorkLimits& limits = run.plan.limits;
    SCOPED_TRACE(fmt::format("seed {}: {}, {} x ({} + {} x {}), chunks of {}, {} taped, {} running",
                             seed, architecture, options.prompts_per_step, prompt,
                             options.num_generations, options.max_completion_length,
                             limits.chunk_rows, limits.taped_layers, limits.running_sequences));
    EXPECT_LE(run.peak, run.plan.tensor_peak);
    EXPECT_LE(run.plan.tensor_peak, run.peak + run.peak / 10);
  }
}

TEST(Plan, UnderEverTighterLimitsHoldsAndChangesNoBit) {
  const Path model = tiny_model("qwen3_moe", kWider);
  Options options = tiny_options();
  options.num_generations = 6;
  options.max_completion_length = 64;
  const Measured free = measure(model, options, 100);
  int64_t smallest = free.peak;
  for (const int64_t percent : {90, 70, 50, 35, 25}) {
    const Rig rig(model, options);
    options.max_memory.reset();
    const MemoryPlan roomy =
        Planner(rig.model, *rig.device, options).training(options, training_workload(options, 100));
    options.max_memory = roomy.peak() - free.part("activations") * (100 - percent) / 100;
    const Measured tight = measure(model, options, 100);
    EXPECT_LE(tight.peak, tight.plan.tensor_peak) << percent;
    EXPECT_LE(tight.plan.tensor_peak, tight.peak + tight.peak / 10) << percent;
    EXPECT_EQ(tight.digest, free.digest) << percent;
    smallest = tight.peak;
  }
  EXPECT_LT(smallest, free.peak / 2);
}

TEST(Plan, NeverHoldsABatchsLogitsOverALargeVocabulary) {
  const Path model = tiny_model("mistral", R"({"vocab_size": 151936, "hidden_size": 4})");
  Options options = tiny_options();
  options.prompts_per_step = 1;
  options.num_generations = 8;
  options.max_completion_length = 40;
  const Measured free = measure(model, options, 4);
  const int64_t logits = int64_t{8} * 40 * 151936 * 4;
  EXPECT_GT(free.peak, logits);

  const Json roomy = describe_plan(model, options, 4);
  options.max_memory = roomy["peak_bytes"].get<int64_t>() - logits * 2 / 3;
  const Measured tight = measure(model, options, 4);
  EXPECT_LE(tight.peak, tight.plan.tensor_peak);
  EXPECT_LT(tight.peak, logits / 2);
  EXPECT_EQ(tight.digest, free.digest);
}

TEST(Plan, LiveBytesDoNotGrowOverTwoHundredSteps) {
  Rig rig(tiny_model("qwen2_moe"));
  rig.options.max_steps = 200;
  rig.options.max_completion_length = 4;
  rig.options.ignore_eos = true;
  rig.options.rollout_ahead = 1;
  rig.options.beta = 0.1;
  rig.limits.taped_layers = 1;
  Steps steps(rig, tiny_reward, tiny_dataset({5, 5, 5}));
  steps.step();
  steps.step();
  const MemoryUse settled = rig.device->memory_use();
  for (int step = 2; step < 200; ++step) steps.step();
  EXPECT_EQ(rig.device->memory_use().live, settled.live);
  EXPECT_EQ(rig.device->memory_use().peak, settled.peak);
}

TEST(Plan, RecomputationCutsADeepModelsMeasuredActivationsFivefold) {
  const Path model = tiny_model("grug_moe", R"({"num_hidden_layers": 26})");
  Options options = tiny_options();
  options.prompts_per_step = 1;
  options.max_completion_length = 128;
  options.gradient_checkpointing = false;
  const Measured taped = measure(model, options, 256);
  options.gradient_checkpointing = true;
  const Measured recomputed = measure(model, options, 256);
  EXPECT_GE(taped.activations(), 5 * recomputed.activations());
  EXPECT_EQ(taped.digest, recomputed.digest);
}

TEST(Plan, CountsSnowballsParametersFromItsConfigAlone) {
  const TempFolder folder;
  put_file(folder / "config.json", tiny_config("grug_moe", R"({"vocab_size": 128256,
      "hidden_size": 2560, "num_hidden_layers": 26, "num_attention_heads": 20, "head_dim": 128,
      "num_key_value_heads": 5, "num_experts": 256, "num_experts_per_tok": 4,
      "intermediate_size": 1280, "shared_expert_intermediate_size": 2560})"));
  std::vector<int64_t> peaks;
  for (const bool recompute : {false, true}) {
    const Options options{.max_completion_length = 6528,
                          .max_memory = int64_t{1} << 45,
                          .gradient_checkpointing = recompute};
    const Json plan = describe_plan(folder.path(), options, 1664);
    EXPECT_EQ(plan["parameters"], 67'078'882'816);
    EXPECT_EQ(plan["expert_slices"], 19'968);
    peaks.push_back(plan["peak_bytes"]);
  }
  EXPECT_GT(peaks[0], peaks[1]);
}

TEST(Plan, RefusesARunThatCannotFitBeforeItLooksForWeights) {
  const TempFolder folder;
  put_file(folder / "config.json", tiny_config("llama"));
  Job job(tiny_options(), folder.path());
  job.options.max_memory = kMiB;
  expect_error([&] { job.train(); }, {"needs at least", "max_memory is 1.00 MiB"});
}

TEST(Plan, SaysSoIfARunWouldFitWithLora) {
  const Path model = tiny_model("llama", R"({"hidden_size": 512, "intermediate_size": 2048})");
  Job job(tiny_options(), model);
  job.options.max_memory =
      describe_plan(model, job.options, 9)["peak_bytes"].get<int64_t>() - 40 * kMiB;
  expect_error([&] { job.train(); }, {"needs at least", "would fit with LoRA"});
  job.options.lora_r = 16;
  EXPECT_EQ(job.train().step, 3);
}

TEST(Plan, InBfloat16HalvesTheKvCacheAndMostOfWhatTapesKeep) {
  const Path model = tiny_model("qwen3_moe", R"({"hidden_size": 48, "num_hidden_layers": 12})");
  Options options = tiny_options();
  options.max_completion_length = 70;
  const Measured wide = measure(model, options, 64);
  options.dtype = "bfloat16";
  const Measured narrow = measure(model, options, 64);
  EXPECT_EQ(2 * narrow.part("kv_cache"), wide.part("kv_cache"));
  EXPECT_LT(narrow.activations(), wide.activations() * 2 / 3);
}

// Each kind of work fits the limit alone, and no two of them fit together.
TEST(ConcurrencyOfMemory, GenerationDuringTrainingTakesTurnsUnderATightLimit) {
  Job alone(tiny_options(), tiny_model("llama", kWider));
  alone.options.max_steps = 6;
  alone.options.ignore_eos = true;
  alone.dataset = tiny_dataset({60, 60});
  Job job(alone.options, alone.model);
  job.dataset = alone.dataset;
  job.options.max_memory = describe_plan(job.model, job.options, 60)["peak_bytes"].get<int64_t>();
  Options large = job.options;
  large.num_generations = 24;

  Trainer trainer(job.model, job.options, job.dataset);
  std::atomic<bool> trained = false;
  std::atomic<int> generated = 0;
  std::optional<Background> outsider;
  job.callbacks.on_start = [&](int64_t) {
    outsider.emplace([&] {
      const std::shared_ptr<void> at_end(nullptr, [&](void*) { generated = INT_MAX; });
      for (; !trained; ++generated) trainer.policy().generate(job.dataset.prompts, large);
    });
  };
  // Every step begins just as another generation does.
  job.callbacks.on_step = [&](const std::string&) {
    for (const int seen = generated; generated == seen && seen != INT_MAX;)
      std::this_thread::yield();
  };
  std::string digest;
  EXPECT_NO_THROW(digest = trainer.train(job.callbacks).weights_digest);
  trained = true;
  outsider->join();
  EXPECT_EQ(digest, alone.train().weights_digest);
}

}  // namespace
}  // namespace zerodrift::test
