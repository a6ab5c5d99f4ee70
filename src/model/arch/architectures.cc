#include "model/arch/architectures.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"
#include "model/block.h"
#include "model/feed_forward/moe.h"

namespace zerodrift {

namespace {

// Around a family's own reader, the keys that mean the same in every config.
ModelSpec read_with(const ConfigReader& config, FamilyReader reader) {
  const Quantization quantization = read_quantization(config);
  config.support_only("is_causal", {"true"});
  config.support_only("per_layer_config", {"{}"});
  config.support_only("transformers_weights",
                      {R"("model.safetensors")", R"("model.safetensors.index.json")"});
  ModelSpec spec = reader(config);
  for (LayerSpec& layer : spec.layers) {
    auto* mlp = std::get_if<MlpSpec>(&layer.feed_forward);
    if (mlp != nullptr && mlp->width == 0) mlp->width = config.size("intermediate_size");
  }
  if (!spec.quantization) spec.quantization = quantization;
  for (const int64_t id : config.integers("eos_token_id")) spec.eos_tokens.push_back(id);
  if (config.number("attention_dropout", 0) != 0) {
    spec.notices.emplace_back(
        "The model's attention_dropout is treated as 0: with dropout, the learner could not "
        "agree with the sampler.");
  }
  return spec;
}

}  // namespace

ModelSpec read_architecture(const ConfigReader& config) {
  static const std::map<std::string, FamilyReader> kReaders = {
      {"deepseek_v3", read_deepseek_v3},
      {"gemma3", read_gemma3},
      {"gemma3_text", read_gemma3_text},
      {"glm4_moe", read_glm4_moe},
      {"glm4_moe_lite", read_glm4_moe_lite},
      {"gpt_oss", read_gpt_oss},
      {"granitemoe", read_granitemoe},
      {"grug_moe", read_grug_moe},
      {"kimi_k2", read_deepseek_v3},
      {"llama", read_llama},
      {"mistral", read_mistral},
      {"mixtral", read_mixtral},
      {"olmoe", read_olmoe},
      {"qwen2", read_qwen2},
      {"qwen2_moe", read_qwen2_moe},
      {"qwen3", read_qwen3},
      {"qwen3_5", read_qwen3_5},
      {"qwen3_5_moe", read_qwen3_5_moe},
      {"qwen3_5_moe_text", read_qwen3_5_moe_text},
      {"qwen3_5_text", read_qwen3_5_text},
      {"qwen3_moe", read_qwen3_moe},
      {"qwen3_next", read_qwen3_next},
  };
  const std::string type = config.text("model_type");
  if (!kReaders.contains(type)) {
    std::vector<std::string> known;
    for (const auto& [name, reader] : kReaders) known.push_back(name);
    config.refuse(
        fmt::format("the architecture '{}' is not supported; model_type must be one of {}", type,
                    format_list(known)));
  }
  ModelSpec spec = read_with(config, kReaders.at(type));
  spec.type = type;
  return spec;
}

ModelSpec read_wrapped(const ConfigReader& config, FamilyReader reader) {
  if (!config.has("text_config")) config.refuse("text_config is missing");
  ModelSpec spec = read_with(config.section("text_config"), reader);
  spec.tied = config.flag("tie_word_embeddings", spec.tied);
  spec.peft.decoder = "model.language_model.";
  return spec;
}

void carry(const std::string& beginning, ModelSpec& spec) {
  for (WeightMap& map : spec.weight_maps) map.carried.push_back(beginning);
}

void check_activation(const ConfigReader& config, Activation activation) {
  if (activation == Activation::kSilu) {
    config.support_only("hidden_act", {R"("silu")", R"("swish")"});
    return;
  }
  for (const char* key : {"hidden_activation", "hidden_act"}) {
    config.support_only(key, {R"("gelu_pytorch_tanh")", R"("gelu_new")"});
  }
}

void check_heads(const ConfigReader& config, const HeadShape& heads, int64_t rope_step) {
  if (heads.heads > 4096) {
    config.refuse(fmt::format("num_attention_heads is {}, but must be at most 4096", heads.heads));
  }
  if (heads.heads % heads.kv_heads != 0) {
    config.refuse(fmt::format("num_key_value_heads ({}) must divide num_attention_heads ({})",
                              heads.kv_heads, heads.heads));
  }
  if (heads.head_dim < rope_step || heads.head_dim > 4096 || heads.head_dim % rope_step != 0) {
    config.refuse(fmt::format("head_dim is {}, but must be a multiple of {} up to 4096",
                              heads.head_dim, rope_step));
  }
}

int64_t read_layer_count(const ConfigReader& config, const ConfigReader::Key& key) {
  const int64_t layers = config.size(key);
  if (layers > 4096) config.refuse(fmt::format("{} layers are more than the 4096 allowed", layers));
  return layers;
}

HeadShape read_heads(const ConfigReader& config, const DecoderDefaults& defaults) {
  const int64_t heads = config.size("num_attention_heads");
  const char* kv_key = "num_key_value_heads";
  const HeadShape shape = {
      heads,
      config.size(kv_key, config.mentions(kv_key) ? heads : defaults.kv_heads.value_or(heads)),
      config.size("head_dim", defaults.head_dim.value_or(config.size("hidden_size") / heads))};
  check_heads(config, shape, 2);
  return shape;
}

ModelSpec read_decoder(const ConfigReader& config, const DecoderDefaults& defaults) {
  ModelSpec spec = read_stack(config, defaults);
  const HeadShape shape = read_heads(config, defaults);
  const auto scale = static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_dim)));
  const auto rope = std::make_shared<RopeSpec>(
      read_rope(config, shape.head_dim, defaults.rope_theta, defaults.rotary_share));
  for (LayerSpec& layer : spec.layers)
    layer.mixer = AttentionSpec{shape, {scale}, rope, defaults.qk_norm};
  return spec;
}

ModelSpec read_stack(const ConfigReader& config, const DecoderDefaults& defaults) {
  check_activation(config, defaults.activation);
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size");
  spec.hidden = config.size("hidden_size");
  spec.layers.assign(read_layer_count(config, "num_hidden_layers"),
                     {.feed_forward = MlpSpec{.gate = {defaults.activation}}});
  spec.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", defaults.norm_epsilon));
  spec.tied = config.flag("tie_word_embeddings", false);
  spec.initial_deviation = config.number("initializer_range", 0.02);
  if (config.has("pad_token_id")) {
    // PyTorch counts a negative index from the end.
    const int64_t padding = config.integer("pad_token_id", -spec.vocabulary);
    spec.padding_token = static_cast<int32_t>(padding < 0 ? padding + spec.vocabulary : padding);
  } else if (!config.mentions("pad_token_id")) {
    spec.padding_token = static_cast<int32_t>(defaults.padding_token);
  }
  spec.build = build_decoder;
  return spec;
}

void read_attention_bias(const ConfigReader& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  for (LayerSpec& layer : spec.layers)
    layer.attention().qkv_bias = layer.attention().output_bias = bias;
}

void read_experts(const ConfigReader& config, const char* width_key, bool renormalised,
                  ModelSpec& spec) {
  // Keys with which other families choose another way of routing.
  config.support_only("scoring_func", {R"("softmax")"});
  config.support_only("topk_method", {R"("greedy")"});
  config.support_only("n_group", {"1"});
  config.support_only("routed_scaling_factor", {"1"});
  config.support_only("router_jitter_noise", {"0"});
  const MoeSpec moe{
      {config.size({"num_experts", "num_local_experts"}), config.size("num_experts_per_tok"),
       renormalised ? RouterScores::kSoftmaxOfChosen : RouterScores::kSoftmax},
      config.size(width_key)};
  use_experts(config, moe, spec);
}

void use_experts(const ConfigReader& config, const MoeSpec& moe, ModelSpec& spec) {
  try {
    check_experts(moe);
  } catch (const InputError& error) {
    config.refuse(error.what());
  }
  for (LayerSpec& layer : spec.layers) layer.feed_forward = moe;
  spec.weight_maps = {{},
                      expert_map("mlp.gate.weight", "mlp.experts.gate_up_proj",
                                 "mlp.experts.gate_up_proj", "mlp.experts.down_proj")};
}

std::vector<bool> read_layer_kinds(const ConfigReader& config, const char* key, const char* yes,
                                   const char* no, const std::function<bool(int64_t)>& usual) {
  const int64_t layers = read_layer_count(config, "num_hidden_layers");
  const std::vector<std::string> types = config.texts(key);
  if (config.has(key) && std::ssize(types) != layers) {
    config.refuse(fmt::format("{} has {} entries for {} layers", key, types.size(), layers));
  }
  std::vector<bool> kinds;
  for (int64_t i = 0; i < layers; ++i) {
    if (!types.empty() && types[i] != yes && types[i] != no) {
      config.refuse(fmt::format("the layer type '{}' is not supported; {} must hold {} or {}",
                                types[i], key, no, yes));
    }
    kinds.push_back(types.empty() ? usual(i) : types[i] == yes);
  }
  return kinds;
}

void read_windows(const ConfigReader& config, int64_t window,
                  const std::function<bool(int64_t)>& slides, ModelSpec& spec) {
  const std::vector<bool> sliding =
      read_layer_kinds(config, "layer_types", "sliding_attention", "full_attention", slides);
  for (size_t i = 0; i < sliding.size(); ++i) {
    if (sliding[i]) spec.layers[i].attention().rule.window = window;
  }
}

}  // namespace zerodrift
