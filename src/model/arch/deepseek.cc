// DeepSeek-V3, and the GLM families that took its router and its attention.
#include <cmath>

#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

// Makes the layers sparse from first_k_dense_replace on, or as mlp_layer_types says.
void read_grouped_experts(const ConfigReader& config, ModelSpec& spec) {
  config.support_only("scoring_func", {R"("sigmoid")"});
  config.support_only("topk_method", {R"("noaux_tc")"});
  config.support_only("moe_layer_freq", {"1"});
  const int64_t width = config.size("moe_intermediate_size");
  const RouterRule router{
      .experts = config.size({"n_routed_experts", "num_local_experts"}),
      .active = config.size("num_experts_per_tok"),
      .scores = config.flag("norm_topk_prob", !config.mentions("norm_topk_prob"))
                    ? RouterScores::kNormalisedSigmoid
                    : RouterScores::kSigmoid,
      .mass = static_cast<float>(config.positive("routed_scaling_factor", 1)),
      .epsilon = 1e-20,
      .groups = ExpertGroups{config.size("n_group", 1), config.size("topk_group", 1)}};
  use_experts(config,
              {.router = router,
               .width = width,
               .shared_width = width * config.size("n_shared_experts", 1),
               .shared_gate = false},
              spec);
  const std::vector<bool> dense = read_layer_kinds(
      config, "mlp_layer_types", "dense", "sparse",
      [&](int64_t layer) { return layer < config.integer("first_k_dense_replace", 0, 1); });
  for (size_t l = 0; l < dense.size(); ++l) {
    if (dense[l]) spec.layers[l].feed_forward = MlpSpec();
  }
  spec.has_balance_loss = false;

  // The layers that predict further tokens follow the decoder's.
  const int64_t extra =
      std::min<int64_t>(config.integer({"num_nextn_predict_layers", "num_mtp_layers"}, 0, 1), 64);
  for (int64_t l = std::ssize(spec.layers); l < std::ssize(spec.layers) + extra; ++l) {
    carry(fmt::format("model.layers.{}.", l), spec);
  }
}

ModelSpec read_latent_decoder(const ConfigReader& config) {
  ModelSpec spec = read_stack(config, {});
  const int64_t heads = config.size("num_attention_heads");
  if (const int64_t kv_heads = config.size("num_key_value_heads", heads); kv_heads != heads) {
    config.refuse(fmt::format(
        "num_key_value_heads is {}, but latent attention needs one for each of the {} heads",
        kv_heads, heads));
  }
  const int64_t plain = config.size("qk_nope_head_dim");
  const int64_t rotary = config.size("qk_rope_head_dim");
  const int64_t values = config.size("v_head_dim");
  if (rotary % 2 != 0)
    config.refuse(fmt::format("qk_rope_head_dim is {}, but must be even", rotary));
  check_heads(config, {heads, heads, std::max(plain + rotary, values)}, 1);
  const double scale = read_score_growth(config) / std::sqrt(static_cast<double>(plain + rotary));
  const LatentAttentionSpec attention{
      .heads = heads,
      .query_rank = config.size("q_lora_rank", 0),
      .kv_rank = config.size("kv_lora_rank"),
      .plain_dim = plain,
      .value_dim = values,
      .scale = static_cast<float>(scale),
      .rope = std::make_shared<RopeSpec>(read_rope(config, rotary, 1e4)),
      .interleaved = config.flag("rope_interleave", !config.mentions("rope_interleave")),
      .bias = config.flag("attention_bias", false)};
  for (LayerSpec& layer : spec.layers) layer.mixer = attention;
  read_grouped_experts(config, spec);
  return spec;
}

}  // namespace

ModelSpec read_deepseek_v3(const ConfigReader& config) {
  config.support_only("mlp_layer_types", {});
  return read_latent_decoder(config.with_defaults(R"({"q_lora_rank": 1536, "n_group": 8,
      "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3})"));
}

ModelSpec read_glm4_moe_lite(const ConfigReader& config) {
  // transformers would take no notice of another number.
  if (!config.has("mlp_layer_types")) config.support_only("first_k_dense_replace", {"1"});
  return read_latent_decoder(config.with_defaults(
      R"({"q_lora_rank": 768, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5})"));
}

ModelSpec read_glm4_moe(const ConfigReader& config) {
  config.support_only("mlp_layer_types", {});
  const QkNorm qk_norm = config.flag("use_qk_norm", false) ? QkNorm::kPerHead : QkNorm::kNone;
  ModelSpec spec = read_decoder(
      config, {.norm_epsilon = 1e-5, .kv_heads = 8, .qk_norm = qk_norm, .rotary_share = 0.5});
  for (LayerSpec& layer : spec.layers)
    layer.attention().qkv_bias = config.flag("attention_bias", false);
  read_grouped_experts(config, spec);
  return spec;
}

}  // namespace zerodrift
