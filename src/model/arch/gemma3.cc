#include <cmath>

#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

// Released wrappers leave out every key that has its usual value.
constexpr const char* kGemmaDefaults = R"({"vocab_size": 262208, "hidden_size": 2304,
    "num_hidden_layers": 26, "num_attention_heads": 8, "max_position_embeddings": 131072,
    "tie_word_embeddings": true})";

// Each type of layer has a RoPE of its own. rope_scaling is about the full layers alone.
std::shared_ptr<const RopeSpec> read_gemma_rope(const ConfigReader& config, int64_t head_dim,
                                                bool slides) {
  const ConfigReader by_type = config.section("rope_parameters");
  for (const std::string& key : by_type.keys()) {
    if (key != "full_attention" && key != "sliding_attention")
      by_type.support_only(key.c_str(), {});
  }
  const ConfigReader rope =
      slides ? by_type.section("sliding_attention")
             : config.section("rope_scaling").with_defaults(by_type.section("full_attention"));
  config.support_only("partial_rotary_factor", {"1"});
  rope.support_only("partial_rotary_factor", {"1"});
  const double theta =
      slides ? config.positive("rope_local_base_freq", 1e4) : config.positive("rope_theta", 1e6);
  return std::make_shared<RopeSpec>(read_rope_section(config, rope, head_dim, theta));
}

}  // namespace

ModelSpec read_gemma3_text(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(kGemmaDefaults);
  config.support_only("use_bidirectional_attention", {"false"});
  config.support_only("attn_logit_softcapping", {});  // transformers would not apply it
  const DecoderDefaults defaults{
      .kv_heads = 4, .head_dim = 256, .padding_token = 0, .activation = Activation::kGelu};
  ModelSpec spec = read_stack(config, defaults);
  const HeadShape heads = read_heads(config, defaults);
  const auto scale =
      static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
  const AttentionSpec full{
      heads, {scale}, read_gemma_rope(config, heads.head_dim, false), QkNorm::kPerHead};
  const AttentionSpec local{heads,
                            {scale, config.size("sliding_window", 4096)},
                            read_gemma_rope(config, heads.head_dim, true),
                            QkNorm::kPerHead};
  const std::vector<bool> sliding = read_layer_kinds(
      config, "layer_types", "sliding_attention", "full_attention",
      [&](int64_t layer) { return (layer + 1) % config.size("sliding_window_pattern", 6) != 0; });
  for (size_t l = 0; l < sliding.size(); ++l) {
    spec.layers[l].mixer = sliding[l] ? local : full;
    std::get<MlpSpec>(spec.layers[l].feed_forward).width = config.size("intermediate_size", 9216);
  }
  read_attention_bias(config, spec);
  spec.gains_from_one = spec.output_norms = true;
  spec.embedding_scale = static_cast<float>(std::sqrt(static_cast<double>(spec.hidden)));
  spec.logit_cap = static_cast<float>(config.positive("final_logit_softcapping", 0));
  return spec;
}

ModelSpec read_gemma3(const ConfigReader& config) {
  // transformers applies it in the text model, but not in the wrapper.
  config.section("text_config").support_only("final_logit_softcapping", {});
  ModelSpec spec = read_wrapped(config, read_gemma3_text);
  spec.weight_maps = {{.rules = {{"lm_head.weight", "language_model.lm_head.weight"}},
                       .decoder = "language_model.model."},
                      {.decoder = "model.language_model."}};
  for (const std::string part : {"vision_tower.", "multi_modal_projector."}) {
    carry(part, spec);
    carry("model." + part, spec);
  }
  spec.peft.lookalikes = R"(.*\.vision_tower\..*)";
  return spec;
}

}  // namespace zerodrift
