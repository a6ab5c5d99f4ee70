// The model families. Each one maps its config.json to a ModelSpec.
#pragma once

#include <functional>
#include <optional>

#include "model/config_reader.h"
#include "model/spec.h"

namespace zerodrift {

// Dispatches on model_type.
ModelSpec read_architecture(const ConfigReader& config);

ModelSpec read_deepseek_v3(const ConfigReader& config);
ModelSpec read_gemma3(const ConfigReader& config);
ModelSpec read_gemma3_text(const ConfigReader& given);
ModelSpec read_glm4_moe(const ConfigReader& config);
ModelSpec read_glm4_moe_lite(const ConfigReader& config);
ModelSpec read_gpt_oss(const ConfigReader& given);
ModelSpec read_granitemoe(const ConfigReader& config);
ModelSpec read_grug_moe(const ConfigReader& config);
ModelSpec read_llama(const ConfigReader& config);
ModelSpec read_mistral(const ConfigReader& config);
ModelSpec read_mixtral(const ConfigReader& config);
ModelSpec read_olmoe(const ConfigReader& config);
ModelSpec read_qwen2(const ConfigReader& config);
ModelSpec read_qwen2_moe(const ConfigReader& config);
ModelSpec read_qwen3(const ConfigReader& config);
ModelSpec read_qwen3_5(const ConfigReader& config);
ModelSpec read_qwen3_5_moe(const ConfigReader& config);
ModelSpec read_qwen3_5_moe_text(const ConfigReader& config);
ModelSpec read_qwen3_5_text(const ConfigReader& config);
ModelSpec read_qwen3_moe(const ConfigReader& config);
ModelSpec read_qwen3_next(const ConfigReader& config);

// --- What the families share ---

using FamilyReader = ModelSpec (*)(const ConfigReader&);

// The language model of a multimodal wrapper, which `reader` reads from its text_config.
ModelSpec read_wrapped(const ConfigReader& config, FamilyReader reader);

// The values that transformers gives a family's keys when they are absent, and its fixed traits.
struct DecoderDefaults {
  double norm_epsilon = 1e-6;
  double rope_theta = 1e4;
  std::optional<int64_t> kv_heads;  // else as many as query heads
  std::optional<int64_t> head_dim;  // else hidden_size / heads
  int64_t padding_token = -1;
  QkNorm qk_norm = QkNorm::kNone;
  std::optional<double> rotary_share;  // if the family heeds partial_rotary_factor
  Activation activation = Activation::kSilu;
};

// Everything but the mixers, which are left empty, with a dense MLP in each layer.
ModelSpec read_stack(const ConfigReader& config, const DecoderDefaults& defaults);

HeadShape read_heads(const ConfigReader& config, const DecoderDefaults& defaults);

// A dense Llama-like decoder with no biases and no window.
ModelSpec read_decoder(const ConfigReader& config, const DecoderDefaults& defaults);

// Throws InputError unless the heads fit together and each has a multiple of `rope_step` columns.
void check_heads(const ConfigReader& config, const HeadShape& heads, int64_t rope_step);

// Throws InputError if the config names another one.
void check_activation(const ConfigReader& config, Activation activation);

int64_t read_layer_count(const ConfigReader& config, const ConfigReader::Key& key);

// attention_bias, on all four projections.
void read_attention_bias(const ConfigReader& config, ModelSpec& spec);

// Makes every layer sparse, with softmax routing and the usual tensor names.
void read_experts(const ConfigReader& config, const char* width_key, bool renormalised,
                  ModelSpec& spec);

// Experts under Qwen's keys, which may leave some layers dense, with or without a shared one.
void read_qwen_experts(const ConfigReader& config, bool shared, ModelSpec& spec);

// Gives every layer these experts, under the usual tensor names.
void use_experts(const ConfigReader& config, const MoeSpec& moe, ModelSpec& spec);

// Tensors whose names begin so are not used, and are saved as they came.
void carry(const std::string& beginning, ModelSpec& spec);

// By layer, whether the list `key` says `yes` and not `no`. Without that key, usual(layer) decides.
std::vector<bool> read_layer_kinds(const ConfigReader& config, const char* key, const char* yes,
                                   const char* no, const std::function<bool(int64_t)>& usual);

// Gives `window` to the layers that layer_types names or, without that key, that slides(i) picks.
void read_windows(const ConfigReader& config, int64_t window,
                  const std::function<bool(int64_t)>& slides, ModelSpec& spec);

}  // namespace zerodrift
