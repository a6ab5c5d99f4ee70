// One answer: nothing that only lays work out changes a token, a metric or a weight. Every run
// here also passes the parity check on every token, which is zero drift.
#include <gtest/gtest.h>

#include <set>

#include "io/json.h"
#include "support/dice.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

struct Experiment {
  Trace run(const WorkLimits& limits, const std::string& device = "cpu", int threads = 1) const {
    Rig rig(model, options, make_device(device, threads, arithmetic_of(options.arithmetic)));
    rig.limits = limits;
    return rig.train(dataset);
  }

  // Room for one sequence of the longest prompt, and no more.
  int64_t fewest_pages() const {
    int64_t pages = 0;
    for (const Tokens& prompt : dataset.prompts) {
      pages = std::max(pages,
                       ceil_div(std::ssize(prompt) + options.max_completion_length - 1, kPageSize));
    }
    return pages;
  }

  Path model;
  Options options = tiny_options();
  Dataset dataset = tiny_dataset();
};

void expect_same(const Trace& expected, const Trace& actual) {
  EXPECT_EQ(expected.digests, actual.digests);
  EXPECT_EQ(expected.metrics, actual.metrics);
  EXPECT_TRUE(expected.rollouts == actual.rollouts);
}

WorkLimits with(int64_t WorkLimits::* limit, int64_t value) {
  WorkLimits limits = kRoomy;
  limits.*limit = value;
  return limits;
}

// An architecture, a mode, and whether it has adapters.
using Variant = std::tuple<const char*, const char*, bool>;

std::string variant_name(const testing::TestParamInfo<Variant>& one) {
  const auto [architecture, mode, adapted] = one.param;
  return fmt::format("{}_{}{}", architecture, mode, adapted ? "_lora" : "");
}

// A MoE, a tied dense model and a hybrid. Groups have more rows and more tokens than a chain of
// 256.
class Layout : public testing::TestWithParam<Variant> {
 protected:
  static Experiment experiment() {
    const auto [architecture, mode, adapted] = GetParam();
    Experiment e{tiny_model(architecture, R"({"num_hidden_layers": 3, "eos_token_id": 3})"),
                 in_mode(with_adapters(tiny_options(), adapted), mode)};
    e.options.num_generations = e.options.arithmetic == "portable" ? 9 : 10;
    e.options.max_completion_length = 70;
    e.options.max_steps = 2;
    e.dataset = tiny_dataset({70, 33, 1, 64});
    return e;
  }

  static const Trace& whole() {
    static std::map<ParamType, Trace> traces;
    if (!traces.contains(GetParam())) traces[GetParam()] = experiment().run(kRoomy);
    return traces[GetParam()];
  }

  static WorkCounts expect_no_change(const WorkLimits& limits) {
    const Trace trace = experiment().run(limits);
    expect_same(whole(), trace);
    return trace.work;
  }
};

TEST_P(Layout, BaselineLearnsFromUnequalLengthsAndSplitsNothing) {
  EXPECT_NE(whole().digests[0], whole().digests[1]);
  std::set<size_t> lengths;
  int64_t most_tokens = 0;
  for (const Rollout& rollout : whole().rollouts) {
    for (const Group& group : rollout.groups) {
      int64_t tokens = 0;
      for (const Completion& one : group.completions) {
        lengths.insert(one.tokens.size());
        tokens += std::ssize(one.tokens);
      }
      most_tokens = std::max(most_tokens, tokens);
    }
  }
  EXPECT_GT(lengths.size(), 10);
  EXPECT_GT(most_tokens, kChainLength);
  const WorkCounts& work = whole().work;
  EXPECT_EQ(work.chunks, 2);
  EXPECT_EQ(work.head_chunks, 2);
  EXPECT_EQ(work.recomputed_layers, 0);
}

TEST_P(Layout, ThreadsAndInstructionSetsChangeNoBit) {
  expect_same(whole(), experiment().run(kRoomy, "reference"));
  for (const std::string& device : cpu_devices()) {
    for (const int threads : {1, 2, 5}) {
      SCOPED_TRACE(fmt::format("{} with {} threads", device, threads));
      expect_same(whole(), experiment().run(kRoomy, device, threads));
    }
  }
}

TEST_P(Layout, MicroBatchesChangeNoBitDownToSplitsInsidePromptsAndCompletions) {
  EXPECT_EQ(expect_no_change(with(&WorkLimits::merged_packs, 1)).micro_batches, 4);
  EXPECT_GT(expect_no_change(with(&WorkLimits::chunk_rows, 256)).chunks, 4);
  EXPECT_GT(expect_no_change(with(&WorkLimits::chunk_rows, 96)).splits_in_completions, 0);
  const WorkCounts finest = expect_no_change(with(&WorkLimits::chunk_rows, kQueryTile));
  EXPECT_EQ(finest.splits_in_prompts, 2 + 1 + 0 + 1);
  EXPECT_GT(finest.splits_in_completions, 0);
}

TEST_P(Layout, HeadChunksChangeNoBit) {
  int64_t fewer = whole().work.head_chunks;
  for (const int64_t rows : {kChainLength, int64_t{37}, int64_t{1}}) {
    const int64_t chunks = expect_no_change(with(&WorkLimits::head_rows, rows)).head_chunks;
    EXPECT_GT(chunks, std::exchange(fewer, chunks));
  }
}

TEST_P(Layout, RecomputationChangesNoBit) {
  for (const int64_t taped : {0, 1, 2}) {
    WorkLimits limits = with(&WorkLimits::taped_layers, taped);
    EXPECT_EQ(expect_no_change(limits).recomputed_layers, 2 * (3 - taped));
    limits.chunk_rows = 64;
    EXPECT_EQ(expect_no_change(limits).recomputed_layers, 4 * (3 - taped));
  }
}

TEST_P(Layout, RunningSequencesChangeNoBit) {
  for (const int64_t running : {1, 4}) {
    expect_no_change(with(&WorkLimits::running_sequences, running));
  }
}

TEST_P(Layout, StarvedKvPoolChangesNoBit) {
  for (const int64_t spare : {0, 5}) {
    expect_no_change(with(&WorkLimits::kv_pages, experiment().fewest_pages() + spare));
  }
}

TEST_P(Layout, PacksOfGroupsHaveOneAnswerOfTheirOwn) {
  Experiment e = experiment();
  e.options.max_steps = 1;
  e.options.prompts_per_step = 4;
  e.options.max_completion_length = 20;
  e.options.router_aux_loss_coef = 0.05;
  const Trace unpacked = e.run(kRoomy);
  e.options.pack_tokens = 1;
  expect_same(unpacked, e.run(kRoomy));
  e.options.pack_tokens = 260;
  const Trace packed = e.run(kRoomy);
  EXPECT_NE(packed.digests, unpacked.digests);
  const Trace apart = e.run(with(&WorkLimits::merged_packs, 1));
  EXPECT_EQ(apart.work.micro_batches, 2);
  expect_same(packed, apart);
  expect_same(packed, e.run({.head_rows = 7, .kv_pages = e.fewest_pages()}, "cpu", 3));
}

INSTANTIATE_TEST_SUITE_P(Models, Layout,
                         testing::Combine(testing::Values("qwen3_moe", "llama", "qwen3_5_moe_text"),
                                          testing::Values("float32"), testing::Bool()),
                         variant_name);
INSTANTIATE_TEST_SUITE_P(TensorCores, Layout,
                         testing::Values(Variant{"qwen3_moe", "hopper", false},
                                         Variant{"llama", "ampere", false}),
                         variant_name);

class Architecture : public testing::TestWithParam<Variant> {};

TEST_P(Architecture, HasZeroDriftAndOneAnswerPastItsWindow) {
  const auto [architecture, mode, adapted] = GetParam();
  Experiment e{tiny_model(architecture), in_mode(with_adapters(tiny_options(), adapted), mode)};
  e.options.max_steps = 2;
  e.options.max_completion_length = 36;
  e.dataset = tiny_dataset({5, 66, 33, 12});
  const Trace whole = e.run(kRoomy);
  EXPECT_NE(whole.digests[0], whole.digests[1]);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("ratio/max":1.0,"ratio/mean":1.0,"ratio/min":1.0,)",
                      whole.metrics.back());
  const WorkLimits tight{.head_rows = 5, .running_sequences = 2, .kv_pages = e.fewest_pages() + 1};
  const Trace split = e.run(tight, "cpu", 3);
  EXPECT_GT(split.work.splits_in_prompts, 0);
  EXPECT_GT(split.work.splits_in_completions, 0);
  expect_same(whole, split);
  // The reference's tensor cores are slow, and the op table and Layout hold the CPU's to them.
  if (e.options.arithmetic == "portable") expect_same(whole, e.run(kRoomy, "reference"));
}

INSTANTIATE_TEST_SUITE_P(All, Architecture,
                         testing::Combine(testing::ValuesIn(kArchitectures),
                                          testing::ValuesIn(kModes), testing::Bool()),
                         variant_name);

Path random_model(Dice& dice, const std::string& architecture) {
  const int64_t kv_heads = dice.between(1, 3);
  const int64_t experts = dice.between(2, 9);
  std::vector<std::pair<const char*, int64_t>> sizes = {
      {"hidden_size", dice.pick({3, 16, 33, 70, 260})},
      {"intermediate_size", dice.pick({1, 17, 48, 270})},
      {"num_hidden_layers", dice.between(1, 3)},
      {"num_key_value_heads", kv_heads},
      {"num_attention_heads", kv_heads * dice.between(1, 3)},
      {"head_dim", 4 * dice.between(1, 5)},
      {"vocab_size", dice.pick({37, 64, 1100})},
      {"sliding_window", dice.pick({1, 7, 32, 65})},
      {"num_experts", experts},
      {"num_local_experts", experts},
      {"num_experts_per_tok", dice.between(1, experts - 1)},
      {"shared_expert_intermediate_size", dice.between(1, 40)}};
  const Json config = Json::parse(tiny_config(architecture));
  if (config.contains("linear_key_head_dim")) {
    sizes.insert(sizes.end(), {{"linear_num_key_heads", kv_heads},
                               {"linear_num_value_heads", kv_heads * dice.between(1, 2)},
                               {"linear_key_head_dim", dice.pick({1, 8, 19})},
                               {"linear_value_head_dim", dice.pick({1, 16, 35})},
                               {"linear_conv_kernel_dim", dice.pick({2, 4, 16})}});
  }
  if (config.contains("n_routed_experts")) {
    const int64_t groups = experts % 2 == 0 && experts > 2 ? 2 : 1;
    sizes.insert(sizes.end(), {{"n_routed_experts", experts},
                               {"n_group", groups},
                               {"topk_group", 1},
                               {"num_experts_per_tok", dice.between(1, experts / groups)}});
  }
  if (config.contains("kv_lora_rank")) {
    sizes.insert(sizes.end(),
                 {{"num_attention_heads", kv_heads}, {"v_head_dim", dice.pick({1, 9, 20})}});
  }
  Json changes = {{"eos_token_id", {2, 3}}};
  for (const auto& [key, size] : sizes) changes[key] = size;
  return tiny_model(architecture, changes.dump());
}

Options random_options(Dice& dice, bool balanced) {
  Options options = tiny_options();
  options.seed = dice.between(0, 1000);
  options.prompts_per_step = dice.between(1, 3);
  options.num_generations = dice.between(2, 5);
  options.max_completion_length = dice.pick({1, 2, 9, 34, 66});
  options.temperature = dice.pick({1.0, 0.7});
  options.top_k = dice.pick({0, 0, 9});
  options.top_p = dice.pick({1.0, 1.0, 0.8});
  options.loss_type = dice.pick({"dapo", "grpo", "dr_grpo", "cispo"});
  options.importance_sampling_level = dice.pick({"token", "sequence"});
  options.beta = dice.pick({0.0, 0.1});
  options.entropy_coef = dice.pick({0.0, 0.01});
  options.router_aux_loss_coef = balanced ? dice.pick({0.0, 0.05}) : 0;
  options.mask_truncated_completions = dice.pick({false, false, true});
  options.dtype = dice.pick({"float32", "bfloat16"});
  options.rollout_interval = dice.between(1, 2);
  options.rollout_ahead = dice.pick({0, 0, 1});
  return options;
}

Options with_random_variants(Dice& dice, Options options) {
  options.loss_type = dice.pick({"dapo", "cispo", "sapo", "vespo", "luspo"});
  options.delta = dice.pick<std::optional<double>>({{}, 1.1});
  options.off_policy_mask_threshold = dice.pick<std::optional<double>>({{}, 0.01});
  options.top_entropy_quantile = dice.pick({1.0, 0.3});
  options.use_adaptive_entropy = dice.flip();
  options.entropy_target = 100;
  options.sync_ref_model = options.beta != 0;
  options.ref_model_sync_steps = dice.between(1, 2);
  return options;
}

TEST(RandomShapes, HaveZeroDriftAndOneAnswer) {
  constexpr int64_t kFamilies = std::ssize(kArchitectures);
  for (int64_t seed = 0; seed < 5 * kFamilies; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Dice dice(seed);
    const std::string architecture = kArchitectures[seed % kArchitectures.size()];
    const Path model = random_model(dice, architecture);
    Options options = random_options(dice, has_balance_loss(architecture));
    if (options.dtype == "bfloat16") options = in_mode(options, kModes[1 + seed % 5 % 3]);
    const Experiment e{
        model,
        seed < 4 * kFamilies ? with_adapters(options, seed >= 3 * kFamilies)
                             : with_random_variants(dice, options),
        tiny_dataset({dice.between(1, 8), dice.between(30, 34), dice.between(60, 68)})};
    const WorkLimits limits{kQueryTile * dice.between(1, 6),
                            dice.between(1, 90),
                            dice.between(1, 3),
                            dice.between(0, 3),
                            dice.between(1, 9),
                            e.fewest_pages() + dice.between(0, 9)};
    expect_same(e.run(kRoomy), e.run(limits, "cpu", 2));
  }
}

}  // namespace
}  // namespace zerodrift::test
