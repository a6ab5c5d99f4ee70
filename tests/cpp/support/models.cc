#include "support/models.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/random.h"
#include "io/json.h"
#include "model/storage.h"
#include "support/folder.h"

namespace zerodrift::test {
namespace {

constexpr const char* kCommon = R"({
  "hidden_size": 19, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 4,
  "num_key_value_heads": 2, "head_dim": 6, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
  "rope_theta": 500})";

const char* own_keys(const std::string& architecture) {
  static const std::map<std::string, const char*> kKeys = {
      {"granitemoe", R"({"num_local_experts": 5, "num_experts_per_tok": 3,
          "attention_multiplier": 0.3, "embedding_multiplier": 1.7, "residual_multiplier": 0.6,
          "logits_scaling": 1.3, "tie_word_embeddings": true})"},
      {"grug_moe", R"({"num_experts": 5, "num_experts_per_tok": 2, "head_dim": 8, "qk_mult": 1.37,
          "shared_expert_intermediate_size": 13, "sliding_window": 11})"},
      {"llama", R"({"attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true,
          "rope_scaling": {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1,
                           "high_freq_factor": 4, "original_max_position_embeddings": 64}})"},
      {"mistral", R"({"sliding_window": 11, "num_key_value_heads": 1})"},
      {"mixtral", R"({"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11})"},
      {"olmoe", R"({"num_experts": 7, "num_experts_per_tok": 3, "num_key_value_heads": 4})"},
      {"qwen2", R"({"use_sliding_window": true, "sliding_window": 11, "max_window_layers": 1,
          "rope_scaling": {"rope_type": "yarn", "factor": 4,
                           "original_max_position_embeddings": 128}})"},
      {"qwen2_moe", R"({"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11,
          "shared_expert_intermediate_size": 13, "mlp_only_layers": [0],
          "use_sliding_window": true, "sliding_window": 11})"},
      {"qwen3", R"({"use_sliding_window": true, "sliding_window": 11, "max_window_layers": 1,
          "num_attention_heads": 3, "num_key_value_heads": 1})"},
      {"qwen3_moe", R"({"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 11,
          "norm_topk_prob": true})"},
      {"qwen3_5_text", R"({"linear_num_key_heads": 2, "linear_num_value_heads": 4,
          "linear_key_head_dim": 5, "linear_value_head_dim": 7, "full_attention_interval": 2,
          "head_dim": 8, "partial_rotary_factor": 0.5, "tie_word_embeddings": true})"},
      {"qwen3_5_moe_text", R"({"linear_num_key_heads": 3, "linear_num_value_heads": 3,
          "linear_key_head_dim": 9, "linear_value_head_dim": 5, "full_attention_interval": 2,
          "head_dim": 8, "partial_rotary_factor": 0.5, "num_experts": 5, "num_experts_per_tok": 2,
          "moe_intermediate_size": 11, "shared_expert_intermediate_size": 13})"},
      {"qwen3_next", R"({"linear_num_key_heads": 2, "linear_num_value_heads": 6,
          "linear_key_head_dim": 5, "linear_value_head_dim": 3, "linear_conv_kernel_dim": 6,
          "head_dim": 8, "partial_rotary_factor": 0.5, "num_experts": 5, "num_experts_per_tok": 2,
          "moe_intermediate_size": 11, "shared_expert_intermediate_size": 13,
          "mlp_only_layers": [0]})"},
      {"gpt_oss", R"({"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11,
          "swiglu_limit": 0.9})"},
      {"glm4_moe", R"({"n_routed_experts": 9, "num_experts_per_tok": 3, "n_group": 3,
          "topk_group": 2, "moe_intermediate_size": 11, "routed_scaling_factor": 1.7, "head_dim": 8,
          "use_qk_norm": true, "attention_bias": true})"},
      {"deepseek_v3", R"({"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4,
          "topk_group": 2, "moe_intermediate_size": 11, "n_shared_experts": 2,
          "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 13,
          "kv_lora_rank": 9, "qk_nope_head_dim": 5, "qk_rope_head_dim": 4, "v_head_dim": 7,
          "rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1,
                           "original_max_position_embeddings": 128}})"},
      {"glm4_moe_lite", R"({"n_routed_experts": 5, "num_experts_per_tok": 2,
          "norm_topk_prob": false, "moe_intermediate_size": 11, "num_key_value_heads": 4,
          "q_lora_rank": 7, "kv_lora_rank": 9, "qk_nope_head_dim": 3, "qk_rope_head_dim": 6,
          "v_head_dim": 11, "rope_interleave": false, "attention_bias": true})"},
      {"gemma3_text", R"({"sliding_window": 11, "sliding_window_pattern": 2,
          "query_pre_attn_scalar": 7, "rope_local_base_freq": 90, "final_logit_softcapping": 2.5,
          "rope_scaling": {"rope_type": "linear", "factor": 8}})"}};
  return kKeys.at(architecture);
}

void write_model(const Path& folder, const std::string& config) {
  const Model model(config, "the tiny config");
  const Random random(1, Purpose::kInitialisation);
  const auto initialise = [&](ParameterId id, int64_t first, std::span<float> out) {
    const Parameter& parameter = model.parameters()[id];
    const double root = std::sqrt(static_cast<double>(parameter.cols));
    // Streams go by name, so the order in which a layer declares its parameters does not matter.
    const auto stream = static_cast<int64_t>(Digest::of(parameter.name).low);
    random.normal(stream, first, parameter.is_matrix() ? 1 / root : 0.2, out);
    // A slow decay lets a recurrent state matter far back.
    if (parameter.name.ends_with("A_log"))
      std::ranges::for_each(out, [](float& x) { x = 8 * x - 2; });
    if (parameter.role != Role::kGain || parameter.starts_at_zero) return;
    for (float& gain : out) gain += 1;
  };
  put_file(folder / "config.json", config);
  write_tensors(folder, "model", Storage(model).to_write(initialise, false));
}

}  // namespace

std::string tiny_config(const std::string& architecture, const std::string& changes) {
  Json config = Json::parse(kCommon);
  config["model_type"] = architecture;
  config["vocab_size"] = kTinyVocabulary;
  config["eos_token_id"] = kTinyEos;
  config.merge_patch(Json::parse(own_keys(architecture)));
  config.merge_patch(Json::parse(changes));
  return config.dump();
}

bool has_balance_loss(const std::string& architecture) {
  return Model(tiny_config(architecture), "the tiny config").spec().has_balance_loss;
}

Path tiny_model(const std::string& architecture, const std::string& changes) {
  static const TempFolder kModels;
  const std::string config = tiny_config(architecture, changes);
  Path folder = kModels / Digest::of(config).hex();
  if (!std::filesystem::exists(folder)) write_model(folder, config);
  return folder;
}

}  // namespace zerodrift::test
