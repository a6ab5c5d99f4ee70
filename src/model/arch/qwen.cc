#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

int64_t read_window(const ConfigReader& config) {
  if (!config.flag("use_sliding_window", false)) return 0;
  return config.size("sliding_window", config.mentions("sliding_window") ? 0 : 4096);
}

int64_t window_layers(const ConfigReader& config) {
  return config.integer("max_window_layers", 0, 28);
}

void read_dense_windows(const ConfigReader& config, ModelSpec& spec) {
  const auto slides = [&](int64_t layer) { return layer >= window_layers(config); };
  read_windows(config, read_window(config), slides, spec);
}

}  // namespace

void read_qwen_experts(const ConfigReader& config, bool shared, ModelSpec& spec) {
  read_experts(config, "moe_intermediate_size", config.flag("norm_topk_prob", false), spec);
  const int64_t shared_width = shared ? config.integer("shared_expert_intermediate_size", 0) : 0;
  for (LayerSpec& layer : spec.layers)
    std::get<MoeSpec>(layer.feed_forward).shared_width = shared_width;
  const int64_t step = config.size("decoder_sparse_step", 1);
  for (int64_t l = 0; l < std::ssize(spec.layers); ++l) {
    if ((l + 1) % step != 0) spec.layers[l].feed_forward = MlpSpec();
  }
  for (const int64_t l : config.integers("mlp_only_layers")) {
    if (l < std::ssize(spec.layers)) spec.layers[l].feed_forward = MlpSpec();
  }
}

ModelSpec read_qwen2(const ConfigReader& config) {
  ModelSpec spec = read_decoder(config, {.kv_heads = 32});
  for (LayerSpec& layer : spec.layers) layer.attention().qkv_bias = true;
  read_dense_windows(config, spec);
  return spec;
}

ModelSpec read_qwen3(const ConfigReader& config) {
  ModelSpec spec =
      read_decoder(config, {.kv_heads = 32, .head_dim = 128, .qk_norm = QkNorm::kPerHead});
  read_attention_bias(config, spec);
  read_dense_windows(config, spec);
  return spec;
}

ModelSpec read_qwen2_moe(const ConfigReader& config) {
  ModelSpec spec = read_decoder(config, {.kv_heads = 16});
  for (LayerSpec& layer : spec.layers) layer.attention().qkv_bias = config.flag("qkv_bias", true);
  read_qwen_experts(config, true, spec);
  const auto slides = [&](int64_t layer) {
    return layer % 2 == 0 && layer < window_layers(config);
  };
  read_windows(config, read_window(config), slides, spec);
  return spec;
}

ModelSpec read_qwen3_moe(const ConfigReader& config) {
  ModelSpec spec = read_decoder(config, {.kv_heads = 4, .qk_norm = QkNorm::kPerHead});
  read_attention_bias(config, spec);
  read_qwen_experts(config, false, spec);
  for (LayerSpec& layer : spec.layers) layer.attention().rule.window = read_window(config);
  return spec;
}

}  // namespace zerodrift
