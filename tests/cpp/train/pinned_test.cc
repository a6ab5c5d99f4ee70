// These digests are the numerics version: every machine, compiler and release must give them. If
// one has to change, kNumericsVersion rises with it. Only the engine's own generators feed them.
#include <gtest/gtest.h>

#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

static_assert(kNumericsVersion == 1);

void expect_digest(const Path& model, const Options& options, const std::string& digest) {
  for (const char* device : {"cpu", "reference"}) {
    Rig rig(model, options, make_device(device, 2, arithmetic_of(options.arithmetic)));
    EXPECT_EQ(rig.train().digests.back(), digest) << device;
  }
}

TEST(Pinned, MixtureOfExperts) {
  Options options = tiny_options();
  options.router_aux_loss_coef = 0.01;
  options.temperature = 0.8;
  options.top_p = 0.95;
  options.lr_scheduler_type = "cosine";
  expect_digest(tiny_model("qwen3_moe"), options, "fb37429c6f56da23ae33adcf5a0ad86c");
}

TEST(Pinned, TiedDense) {
  Options options = tiny_options();
  options.beta = 0.04;
  options.rollout_interval = 2;
  options.top_k = 20;
  expect_digest(tiny_model("llama"), options, "db92c25a34176ecaa71e80dd45d2fc8c");
}

TEST(Pinned, SnowballInBfloat16) {
  Options options = tiny_options();
  options.dtype = "bfloat16";
  options.loss_type = "grpo";
  options.weight_decay_all = true;
  expect_digest(tiny_model("grug_moe"), options, "30d89b09d5b2a66e38197a78151455d8");
}

TEST(Pinned, TensorCores) {
  Options options = tiny_options();
  options.max_steps = 2;
  expect_digest(tiny_model("grug_moe"), in_mode(options, "hopper"),
                "c1de85734fd547c0db24da5c5d6dceab");
  expect_digest(tiny_model("grug_moe"), in_mode(options, "ampere"),
                "e7f13080eeb446bc4458a7c00e6cbfaf");
}

TEST(Pinned, RecurrentLayersInBothDtypes) {
  Options options = tiny_options();
  expect_digest(tiny_model("qwen3_5_moe_text"), options, "48c028ebb0345dafd10561f713aa5762");
  options.dtype = "bfloat16";
  expect_digest(tiny_model("qwen3_next"), options, "a651512d18c7d525686dceacea13a99e");
}

TEST(Pinned, SinksAndClampedExperts) {
  expect_digest(tiny_model("gpt_oss"), tiny_options(), "31749f39fa688b7369b1d1a3bc680cb5");
}

TEST(Pinned, LatentAttentionAndGroupedRouting) {
  expect_digest(tiny_model("deepseek_v3"), tiny_options(), "e6dcca9f89c48d5232bf22cac2610c90");
}

TEST(Pinned, GeluAndCappedLogits) {
  expect_digest(tiny_model("gemma3_text"), tiny_options(), "cf822693090a9a41e4ce41dc76087d0b");
}

// The models above are too small for a sum to reach a second chain or block, or a tensor a second
// leaf.
TEST(Pinned, SumsLongerThanAChainAndABlock) {
  Options options = tiny_options();
  options.max_steps = 1;
  options.prompts_per_step = 1;
  options.shuffle_dataset = false;
  Rig rig(tiny_model("qwen2", R"({"hidden_size": 270, "vocab_size": 1100})"), options);
  EXPECT_EQ(rig.train(tiny_dataset({290})).digests.back(), "26b1ba169a1a785e334f9619094420c6");
}

}  // namespace
}  // namespace zerodrift::test
