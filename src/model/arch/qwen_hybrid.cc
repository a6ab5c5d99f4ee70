// Qwen3-Next and Qwen3.5: most layers are recurrent, and the rest have gated attention.
#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

constexpr const char* kWrapped = "model.language_model.";

GatedDeltaNetSpec read_delta_net(const ConfigReader& config, bool packed) {
  const auto size = [&](const char* key, int64_t usual, int64_t least, int64_t most) {
    const int64_t value = config.integer(key, least, usual);
    if (value > most)
      config.refuse(fmt::format("{} is {}, but must be at most {}", key, value, most));
    return value;
  };
  const GatedDeltaNetSpec net{
      .key_heads = size("linear_num_key_heads", 16, 1, 4096),
      .value_heads = size("linear_num_value_heads", 32, 1, 4096),
      .key_dim = size("linear_key_head_dim", 128, 1, DeltaRule::kWidestHead),
      .value_dim = size("linear_value_head_dim", 128, 1, DeltaRule::kWidestHead),
      .taps = size("linear_conv_kernel_dim", 4, 2, Convolution::kMostTaps),
      .packed = packed};
  if (net.value_heads % net.key_heads != 0) {
    config.refuse(fmt::format("linear_num_key_heads ({}) must divide linear_num_value_heads ({})",
                              net.key_heads, net.value_heads));
  }
  return net;
}

ModelSpec read_hybrid(const ConfigReader& config, int64_t kv_heads, bool packed) {
  config.support_only("attn_output_gate", {"true"});
  config.support_only("output_gate_type", {R"("swish")", R"("silu")"});
  config.support_only("mamba_ssm_dtype", {R"("float32")"});
  config.support_only("use_sliding_window", {"false"});
  // On text, the three position axes of mRoPE agree, and it is plain RoPE.
  ModelSpec spec = read_decoder(
      config,
      {.kv_heads = kv_heads, .head_dim = 256, .qk_norm = QkNorm::kPerHead, .rotary_share = 0.25});
  spec.gains_from_one = true;
  read_attention_bias(config, spec);
  const std::vector<bool> recurrent = read_layer_kinds(
      config, "layer_types", "linear_attention", "full_attention",
      [&](int64_t layer) { return (layer + 1) % config.size("full_attention_interval", 4) != 0; });
  const GatedDeltaNetSpec net = read_delta_net(config, packed);
  for (size_t l = 0; l < recurrent.size(); ++l) {
    spec.layers[l].attention().output_gate = true;
    if (recurrent[l]) spec.layers[l].mixer = net;
  }
  return spec;
}

void read_hybrid_experts(const ConfigReader& config, ModelSpec& spec) {
  config.size("shared_expert_intermediate_size");  // these families always have one
  read_qwen_experts(config.with_defaults(R"({"norm_topk_prob": true})"), true, spec);
}

// Files may hold a vision tower and a layer that predicts further tokens, and may spell the
// decoder as the wrapper does. A new model is spelled as its config's class would.
ModelSpec with_spellings(ModelSpec spec) {
  carry("model.visual.", spec);
  carry("mtp.", spec);
  for (WeightMap map : std::vector(spec.weight_maps)) {
    map.decoder = kWrapped;
    spec.weight_maps.push_back(map);
  }
  return spec;
}

ModelSpec read_wrapper(const ConfigReader& config, FamilyReader text) {
  ModelSpec spec = read_wrapped(config, text);
  std::ranges::stable_partition(spec.weight_maps,
                                [](const WeightMap& map) { return map.decoder == kWrapped; });
  return spec;
}

}  // namespace

ModelSpec read_qwen3_next(const ConfigReader& config) {
  ModelSpec spec = read_hybrid(config, 2, true);
  read_hybrid_experts(config, spec);
  return with_spellings(spec);
}

ModelSpec read_qwen3_5_text(const ConfigReader& config) {
  return with_spellings(read_hybrid(config, 4, false));
}

ModelSpec read_qwen3_5_moe_text(const ConfigReader& config) {
  // Qwen3-Next's switches, which this family lacks.
  config.support_only("norm_topk_prob", {"true"});
  config.support_only("decoder_sparse_step", {"1"});
  config.support_only("mlp_only_layers", {"[]"});
  ModelSpec spec = read_hybrid(config, 2, false);
  read_hybrid_experts(config, spec);
  spec.peft.targets_reach_experts = false;
  return with_spellings(spec);
}

ModelSpec read_qwen3_5(const ConfigReader& config) {
  return read_wrapper(config, read_qwen3_5_text);
}

ModelSpec read_qwen3_5_moe(const ConfigReader& config) {
  return read_wrapper(config, read_qwen3_5_moe_text);
}

}  // namespace zerodrift
