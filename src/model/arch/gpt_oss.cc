#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

WeightMap gpt_oss_map() {
  WeightMap map{
      .rules = {{"mlp.gate.weight", "mlp.router.weight"}, {"mlp.gate.bias", "mlp.router.bias"}}};
  for (const std::string projection : {"gate", "up", "down"}) {
    const std::string parameter = "mlp.experts.{}." + projection + "_proj.";
    const std::string tensor =
        projection == "down" ? "mlp.experts.down_proj" : "mlp.experts.gate_up_proj";
    map.rules.push_back({parameter + "weight", tensor, true});
    map.rules.push_back({parameter + "bias", tensor + "_bias", true});
  }
  return map;
}

}  // namespace

ModelSpec read_gpt_oss(const ConfigReader& given) {
  const char* yarn = R"({"rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                          "original_max_position_embeddings": 4096}})";
  const ConfigReader config = given.with_defaults(R"({"attention_bias": true})")
                                  .with_defaults(given.has("rope_parameters") ? "{}" : yarn);
  ModelSpec spec = read_decoder(
      config, {.norm_epsilon = 1e-5, .rope_theta = 150'000, .kv_heads = 8, .head_dim = 64});
  read_attention_bias(config, spec);
  read_windows(
      config, config.size("sliding_window", config.mentions("sliding_window") ? 0 : 128),
      [](int64_t layer) { return layer % 2 == 0; }, spec);
  // Released configs have both keys. Reading them as one refuses a pair that differs.
  config.size({"num_experts_per_tok", "experts_per_token"});
  read_experts(config, "intermediate_size", true, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.attention().sinks = true;
    auto& moe = std::get<MoeSpec>(layer.feed_forward);
    moe.bias = true;
    moe.gate = {.activation = Activation::kClampedSilu,
                .sharpness = static_cast<float>(config.positive("swiglu_alpha", 1.702)),
                .limit = static_cast<float>(config.positive("swiglu_limit", 7))};
  }
  spec.weight_maps = {gpt_oss_map()};
  spec.peft.targets_reach_experts = false;
  return spec;
}

}  // namespace zerodrift
