// Marin's Snowball. It differs from Llama in too many places for switches, so it has its own
// norms, attention and experts.
#include <cmath>

#include "model/arch/architectures.h"
#include "model/block.h"
#include "model/feed_forward/moe.h"
#include "model/mixers/attention.h"

namespace zerodrift {
namespace {

// Constants of the architecture that its config does not carry.
constexpr int64_t kGateRank = 128;
constexpr float kRoutingMass = 2.5F;
constexpr float kQkEpsilon = 1e-6F;
constexpr float kHeadGateScale = 2;
constexpr int64_t kLongLayerPeriod = 4;

// u * sigmoid(up(silu(down(u)))), with u the RMS-normalised input.
class GatedNorm {
 public:
  GatedNorm(const Scope& scope, const char* norm, const char* gate, const ModelSpec& spec)
      : norm_(scope.norm(norm, spec.hidden, spec.norm_epsilon)),
        down_(scope.in(gate).linear("down_proj", kGateRank, spec.hidden)),
        up_(scope.in(gate).linear("up_proj", spec.hidden, kGateRank)) {}

  Var operator()(const Pass& pass, const Var& x) const {
    const Var u = rms_norm(pass, x, norm_);
    const Var inner = silu(pass, linear(pass, u, down_, pass.precision));
    return gated_activation(pass, {Activation::kSigmoid}, linear(pass, inner, up_, pass.precision),
                            u);
  }

 private:
  RmsNorm norm_;
  Linear down_;
  Linear up_;
};

// Each head's output loses its component along the token's own value, and is then gated.
class GrugAttention : public SelfAttention {
 public:
  GrugAttention(const Scope& scope, const ModelSpec& model, const AttentionSpec& spec)
      : SelfAttention(scope, model, spec),
        head_gate_{scope.declare({.name = "attn_gate.weight",
                                  .rows = spec.heads.heads,
                                  .cols = model.hidden,
                                  .starts_at_zero = true})} {
    const RmsNorm without_gain{kNoParameter, heads_.head_dim, kQkEpsilon};
    qk_norms_ = {without_gain, without_gain};
  }

 protected:
  Var finish(const Pass& pass, const Var& y, const Var& x, const Heads& heads) const override {
    const Var z = remove_value_component(pass, y, heads.v, heads_.head_dim);
    const Var gate = linear(pass, x, head_gate_, pass.precision);
    const Var gated = gated_activation(pass, {Activation::kSigmoid, kHeadGateScale}, gate, z);
    return SelfAttention::finish(pass, gated, x, heads);
  }

 private:
  Linear head_gate_;
};

// Routed experts under a frozen router bias, and a shared expert with no gate.
class GrugMoe : public FeedForward {
 public:
  GrugMoe(const Scope& layer, int64_t hidden, const MoeSpec& spec)
      : routed_(layer.in("mlp"), hidden, spec,
                layer.declare({.name = "mlp.router.bias",
                               .cols = spec.router.experts,
                               .role = Role::kBias,
                               .trained = false})),
        shared_(layer.in("shared_expert"), hidden, {spec.shared_width}) {}

  Var forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const override {
    const Var routed = routed_.forward(pass, x, context);
    return add(pass, routed, shared_.forward(pass, x, context));
  }

 private:
  RoutedExperts routed_;
  Mlp shared_;
};

Network build_grug(const ModelSpec& spec, const Scope& scope) {
  Network network;
  network.enter = GatedNorm(scope, "embed_norm", "embed_gated_norm", spec);
  for (int64_t l = 0; l < std::ssize(spec.layers); ++l) {
    const Scope layer = scope.layer(l);
    Block& block = network.blocks.emplace_back();
    block.mixer_norm = GatedNorm(layer, "input_layernorm", "attn_gated_norm", spec);
    block.mixer = std::make_unique<GrugAttention>(layer.in("self_attn"), spec,
                                                  std::get<AttentionSpec>(spec.layers[l].mixer));
    block.feed_forward_norm = GatedNorm(layer, "post_attention_layernorm", "mlp_gated_norm", spec);
    block.feed_forward = std::make_unique<GrugMoe>(layer, spec.hidden, *spec.layers[l].moe());
  }
  network.leave = GatedNorm(scope, "norm", "final_gated_norm", spec);
  return network;
}

// Other architectures share this model_type, and are told apart by these keys.
void refuse_relatives(const ConfigReader& config) {
  config.support_only("grugmoe_artifact_schema_version", {"1"});
  config.support_only("grugmoe_attention_mode", {R"("production")"});
  config.support_only("disable_pko", {"true"});
  config.support_only("disable_long_rope", {"true"});
  config.support_only("router_z_loss_coef", {"0"});
  config.support_only("tie_word_embeddings", {"false"});
  config.support_only("rope_scaling", {});
  config.section("rope_parameters").support_only("rope_type", {R"("default")"});
  for (const char* key : {"sconv", "global_every", "rope_fused", "num_shared_experts",
                          "local_kv_heads", "global_kv_heads", "mtp_depth"}) {
    if (config.mentions(key)) {
      config.refuse(fmt::format("{} belongs to a variant of grug_moe that is not supported", key));
    }
  }
}

MoeSpec read_grug_experts(const ConfigReader& config) {
  const MoeSpec moe = {
      .router = {config.size({"num_experts", "num_local_experts"}),
                 config.size({"num_experts_per_tok", "num_experts_per_token"}),
                 RouterScores::kNormalisedSigmoid, kRoutingMass},
      .width = config.size({"moe_intermediate_size", "intermediate_dim", "intermediate_size"}),
      .shared_width =
          config.size({"shared_expert_intermediate_size", "shared_expert_intermediate_dim"})};
  if (moe.router.active >= moe.router.experts) {
    config.refuse(fmt::format("num_experts_per_tok is {}, but must be below the {} routed experts",
                              moe.router.active, moe.router.experts));
  }
  return moe;
}

}  // namespace

ModelSpec read_grug_moe(const ConfigReader& config) {
  refuse_relatives(config);
  check_activation(config, Activation::kSilu);
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size");
  spec.hidden = config.size({"hidden_size", "hidden_dim"});
  const int64_t heads = config.size({"num_attention_heads", "num_heads"});
  const HeadShape shape = {heads, config.size({"num_key_value_heads", "num_kv_heads"}),
                           config.size({"head_dim", "attention_head_dim"}, spec.hidden / heads)};
  check_heads(config, shape, 4);
  const auto rope = std::make_shared<RopeSpec>(read_rope(config, shape.head_dim / 2, 1e4));
  spec.norm_epsilon = static_cast<float>(config.positive({"rms_norm_eps", "layer_norm_eps"}, 1e-5));
  spec.initial_deviation = config.number({"initializer_range", "initializer_std"}, 0.02);
  spec.has_balance_loss = false;
  spec.weight_maps = {expert_map("mlp.router.weight", "mlp.experts.gate_proj.weight",
                                 "mlp.experts.up_proj.weight", "mlp.experts.down_proj.weight"),
                      {.rules = {{"mlp.gate.weight", "mlp.router.weight"}}}};
  const MoeSpec moe = read_grug_experts(config);

  // Short layers have a window and positions; long ones have neither.
  const double scale = config.positive("qk_mult") / std::sqrt(static_cast<double>(shape.head_dim));
  const AttentionRule short_rule{static_cast<float>(scale), config.size("sliding_window")};
  const AttentionRule long_rule{
      static_cast<float>(scale * config.positive("qk_mult_long_scale", 1))};
  const int64_t layers = read_layer_count(config, {"num_hidden_layers", "num_layers"});
  for (int64_t l = 0; l < layers; ++l) {
    const bool is_long = (l + 1) % kLongLayerPeriod == 0 || l == layers - 1;
    spec.layers.push_back(
        {is_long ? AttentionSpec{shape, long_rule} : AttentionSpec{shape, short_rule, rope}, moe});
  }
  spec.build = build_grug;
  return spec;
}

}  // namespace zerodrift
