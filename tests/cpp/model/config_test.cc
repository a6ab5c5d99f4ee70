#include "model/feed_forward/moe.h"
#include "model/model.h"
#include "support/errors.h"
#include "support/models.h"

namespace zerodrift::test {
namespace {

struct Refusal {
  const char* architecture;
  const char* changes;
  std::vector<std::string> words;
};

void expect_refused(const std::vector<Refusal>& refusals) {
  for (const Refusal& one : refusals) {
    SCOPED_TRACE(one.changes);
    const auto read = [&] { Model(tiny_config(one.architecture, one.changes), "config.json"); };
    expect_error(read, one.words);
    expect_error(read, {"config.json"});
  }
}

TEST(Config, ExpertCountsOutOfRangeAreRefused) {
  expect_refused({
      {"qwen3_moe", R"({"num_experts": 0})", {"num_experts is 0"}},
      {"qwen3_moe", R"({"num_experts_per_tok": 0})", {"num_experts_per_tok is 0"}},
      {"mixtral", R"({"num_experts_per_tok": 6})", {"num_experts_per_tok is 6", "5 routed"}},
      {"grug_moe", R"({"num_experts_per_tok": 5})", {"below the 5"}},
      {"qwen2_moe", R"({"shared_expert_intermediate_size": -1})", {"shared_expert"}},
      {"grug_moe", R"({"shared_expert_intermediate_size": 0})", {"shared_expert"}},
  });
}

TEST(Config, ExpertCountsAtTheirBoundsAreAccepted) {
  for (const char* changes :
       {R"({"num_experts": 1, "num_experts_per_tok": 1})",
        R"({"num_experts_per_tok": 5, "shared_expert_intermediate_size": 0})"}) {
    const Model model(tiny_config("qwen2_moe", changes), "config.json");
    EXPECT_EQ(model.spec().layers.back().moe()->router.active, model.spec().experts());
  }
}

TEST(Config, ExpertCountsAreCheckedAgainWhereTheLayerIsBuilt) {
  const auto building = [](const MoeSpec& moe) {
    return [moe] {
      Parameters parameters;
      RoutedExperts(Scope(parameters), 4, moe);
    };
  };
  expect_error(building({{0, 1}, 4}), {"at least 1 routed expert"});
  expect_error(building({{4, 0}, 4}), {"num_experts_per_tok is 0"});
  expect_error(building({{4, 5}, 4}), {"num_experts_per_tok is 5"});
  expect_error(building({{4, 2}, 4, -1}), {"shared expert"});
}

TEST(Config, AnEosOutsideTheVocabularyIsNamed) {
  const Model model = Model::read(tiny_model("llama", R"({"eos_token_id": [36, 37]})"));
  ASSERT_EQ(model.spec().notices.size(), 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "eos_token_id 37", model.spec().notices[0]);
}

TEST(Config, WhatIsNotImplementedIsRefusedByName) {
  expect_refused({
      {"llama", R"({"model_type": "gpt2"})", {"gpt2", "qwen3_moe"}},
      {"llama", R"({"is_causal": false})", {"is_causal"}},
      {"llama", R"({"transformers_weights": "other.safetensors"})", {"transformers_weights"}},
      {"llama", R"({"per_layer_config": {"1": {"head_dim": 4}}})", {"per_layer_config"}},
      {"llama", R"({"hidden_act": "gelu"})", {"hidden_act", "gelu"}},
      {"llama", R"({"quantization_config": {"quant_method": "awq"}})", {"awq"}},
      {"llama", R"({"rope_scaling": {"rope_type": "longrope"}})", {"longrope"}},
      {"mistral", R"({"rope_parameters": {"rope_type": "dynamic"}})", {"dynamic"}},
      {"mistral", R"({"partial_rotary_factor": 0.5})", {"partial_rotary_factor"}},
      {"qwen3", R"({"layer_types": ["full_attention", "mamba"]})", {"mamba"}},
      {"olmoe", R"({"clip_qkv": 8})", {"clip_qkv"}},
      {"qwen3_moe", R"({"scoring_func": "sigmoid"})", {"scoring_func", "sigmoid"}},
      {"qwen3_moe", R"({"topk_method": "noaux_tc"})", {"noaux_tc"}},
      {"mixtral", R"({"router_jitter_noise": 0.1})", {"router_jitter_noise"}},
  });
}

TEST(Config, WhatRecurrentAndLatentFamiliesCannotHonourIsRefusedByName) {
  expect_refused({
      {"qwen3_5_text", R"({"attn_output_gate": false})", {"attn_output_gate"}},
      {"qwen3_5_text", R"({"linear_num_value_heads": 3})", {"linear_num_key_heads (2)", "divide"}},
      {"qwen3_5_text", R"({"linear_key_head_dim": 257})", {"linear_key_head_dim", "at most 256"}},
      {"qwen3_5_text", R"({"linear_conv_kernel_dim": 1})", {"linear_conv_kernel_dim is 1"}},
      {"qwen3_5_text", R"({"partial_rotary_factor": 0.4})", {"partial_rotary_factor", "even"}},
      {"qwen3_5_text", R"({"partial_rotary_factor": 1.5})", {"partial_rotary_factor is 1.5"}},
      {"qwen3_5_text",
       R"({"layer_types": ["linear_attention", "sliding_attention"]})",
       {"sliding_attention"}},
      {"qwen3_5_text", R"({"model_type": "qwen3_5"})", {"text_config is missing"}},
      {"qwen3_5_text", R"({"output_gate_type": "sigmoid"})", {"output_gate_type"}},
      {"qwen3_5_moe_text", R"({"norm_topk_prob": false})", {"norm_topk_prob"}},
      {"qwen3_next", R"({"shared_expert_intermediate_size": 0})", {"shared_expert"}},
      {"gpt_oss", R"({"experts_per_token": 3})", {"experts_per_token is 3"}},
      {"glm4_moe", R"({"n_group": 2})", {"n_group is 2", "9 routed"}},
      {"glm4_moe", R"({"topk_group": 4})", {"topk_group is 4"}},
      {"glm4_moe", R"({"num_experts_per_tok": 7})", {"only 6 experts"}},
      {"deepseek_v3", R"({"scoring_func": "softmax"})", {"scoring_func"}},
      {"deepseek_v3", R"({"num_key_value_heads": 2})", {"num_key_value_heads is 2"}},
      {"deepseek_v3", R"({"qk_rope_head_dim": 3})", {"qk_rope_head_dim is 3"}},
      {"glm4_moe_lite", R"({"first_k_dense_replace": 2})", {"first_k_dense_replace"}},
      {"gemma3_text", R"({"hidden_activation": "gelu"})", {"hidden_activation"}},
      {"gemma3_text", R"({"attn_logit_softcapping": 50})", {"attn_logit_softcapping"}},
      {"gemma3_text", R"({"use_bidirectional_attention": true})", {"use_bidirectional"}},
      {"gemma3_text",
       R"({"rope_parameters": {"rope_theta": 7}})",
       {"rope_theta", "rope_parameters"}},
  });
}

TEST(Config, SnowballsRelativesAreRefused) {
  expect_refused({
      {"grug_moe", R"({"disable_pko": false})", {"disable_pko"}},
      {"grug_moe", R"({"disable_long_rope": false})", {"disable_long_rope"}},
      {"grug_moe", R"({"router_z_loss_coef": 0.001})", {"router_z_loss_coef"}},
      {"grug_moe", R"({"grugmoe_artifact_schema_version": 2})", {"schema_version"}},
      {"grug_moe", R"({"mtp_depth": 0})", {"mtp_depth"}},
      {"grug_moe", R"({"qk_mult": null})", {"qk_mult is missing"}},
      {"grug_moe", R"({"hidden_dim": 20})", {"hidden_size is 19", "hidden_dim is 20"}},
  });
}

TEST(Config, SizesThatDoNotFitTogetherAreRefused) {
  expect_refused({
      {"llama", R"({"num_key_value_heads": 3})", {"must divide"}},
      {"qwen3", R"({"num_attention_heads": 1073741824})", {"num_attention_heads", "at most"}},
      {"llama", R"({"head_dim": 7})", {"head_dim is 7"}},
      {"grug_moe", R"({"head_dim": 6})", {"multiple of 4"}},
      {"llama", R"({"vocab_size": null})", {"vocab_size is missing"}},
      {"llama", R"({"hidden_size": 19.5})", {"hidden_size is 19.5"}},
      {"llama", R"({"rms_norm_eps": "small"})", {"rms_norm_eps"}},
      {"qwen3", R"({"layer_types": ["full_attention"]})", {"1 entries for 2 layers"}},
  });
}

}  // namespace
}  // namespace zerodrift::test
