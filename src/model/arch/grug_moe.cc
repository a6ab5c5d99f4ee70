// Marin's Snowball. It differs from Llama in too many places for switches, so it has its own block.
#include <cmath>

#include "model/arch/architectures.h"
#include "model/network.h"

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
    return gate(pass, Activation::kSigmoid, linear(pass, inner, up_, pass.precision), u);
  }

 private:
  RmsNorm norm_;
  Linear down_;
  Linear up_;
};

class GrugBlock : public Block {
 public:
  GrugBlock(const Scope& scope, const ModelSpec& spec, const LayerSpec& layer)
      : rotary_(layer.rotary),
        head_norm_{kNoParameter, spec.heads.head_dim, kQkEpsilon},
        attention_norm_(scope, "input_layernorm", "attn_gated_norm", spec),
        attention_(scope.in("self_attn"), spec),
        head_gate_{scope.declare({.name = "self_attn.attn_gate.weight",
                                  .rows = spec.heads.heads,
                                  .cols = spec.hidden,
                                  .starts_at_zero = true})},
        mlp_norm_(scope, "post_attention_layernorm", "mlp_gated_norm", spec),
        experts_(scope.in("mlp"), spec,
                 scope.declare({.name = "mlp.router.bias",
                                .cols = spec.moe.router.experts,
                                .role = Role::kBias,
                                .trained = false})),
        shared_expert_(scope.in("shared_expert"), spec.hidden, spec.moe.shared_width) {}

  Heads before_attention(const Pass& pass, const Var& h, const Rotation& rotation) const override {
    Heads heads = attention_.split(pass, attention_norm_(pass, h));
    for (Var* x : {&heads.q, &heads.k}) {
      *x = rms_norm(pass, *x, head_norm_);
      if (rotary_) *x = rotate(pass, *x, rotation);
    }
    return heads;
  }

  Var after_attention(const Pass& pass, const Var& h, const Heads& heads, const Var& y,
                      RouterObserver* observer) const override {
    const Var z = reject(pass, y, heads.v, head_norm_.width);
    const Var opening = linear(pass, heads.input, head_gate_, pass.precision);
    const Var gated = gate(pass, Activation::kSigmoid, opening, z, kHeadGateScale);
    const Var attended = add(pass, h, attention_.merge(pass, gated));
    const Var m = mlp_norm_(pass, attended);
    const Var routed = experts_(pass, m, observer);
    return add(pass, attended, add(pass, routed, shared_expert_(pass, m)));
  }

 private:
  bool rotary_;
  RmsNorm head_norm_;
  GatedNorm attention_norm_;
  AttentionProjections attention_;
  Linear head_gate_;
  GatedNorm mlp_norm_;
  RoutedExperts experts_;
  Mlp shared_expert_;
};

Network build_grug(const ModelSpec& spec, const Scope& scope) {
  Network network;
  network.enter = GatedNorm(scope, "embed_norm", "embed_gated_norm", spec);
  for (int64_t l = 0; l < std::ssize(spec.layers); ++l) {
    network.blocks.push_back(std::make_unique<GrugBlock>(scope.layer(l), spec, spec.layers[l]));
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

void read_grug_experts(const ConfigReader& config, ModelSpec& spec) {
  spec.moe = {
      .router = {config.size({"num_experts", "num_local_experts"}),
                 config.size({"num_experts_per_tok", "num_experts_per_token"}),
                 RouterScores::kNormalisedSigmoid, kRoutingMass},
      .width = config.size({"moe_intermediate_size", "intermediate_dim", "intermediate_size"}),
      .shared_width =
          config.size({"shared_expert_intermediate_size", "shared_expert_intermediate_dim"}),
      .has_balance_loss = false};
  if (spec.moe.router.active >= spec.moe.router.experts) {
    config.refuse(fmt::format("num_experts_per_tok is {}, but must be below the {} routed experts",
                              spec.moe.router.active, spec.moe.router.experts));
  }
  spec.expert_names = {
      {ExpertNames::Form::kStacked, "mlp.router.weight", "mlp.experts.gate_proj.weight",
       "mlp.experts.up_proj.weight", "mlp.experts.down_proj.weight"},
      {ExpertNames::Form::kSeparate, "mlp.router.weight", "mlp.experts.{}.gate_proj.weight",
       "mlp.experts.{}.up_proj.weight", "mlp.experts.{}.down_proj.weight"}};
}

}  // namespace

ModelSpec read_grug_moe(const ConfigReader& config) {
  refuse_relatives(config);
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size");
  spec.hidden = config.size({"hidden_size", "hidden_dim"});
  const int64_t heads = config.size({"num_attention_heads", "num_heads"});
  spec.heads = {heads, config.size({"num_key_value_heads", "num_kv_heads"}),
                config.size({"head_dim", "attention_head_dim"}, spec.hidden / heads)};
  check_heads(config, spec.heads, 4);
  spec.rope = read_rope(config, spec.heads.head_dim / 2, 1e4);
  spec.norm_epsilon = static_cast<float>(config.positive({"rms_norm_eps", "layer_norm_eps"}, 1e-5));
  spec.initial_deviation = config.number({"initializer_range", "initializer_std"}, 0.02);
  read_grug_experts(config, spec);

  // Short layers have a window and positions; long ones have neither.
  const double scale =
      config.positive("qk_mult") / std::sqrt(static_cast<double>(spec.heads.head_dim));
  const AttentionRule short_rule{static_cast<float>(scale), config.size("sliding_window")};
  const AttentionRule long_rule{
      static_cast<float>(scale * config.positive("qk_mult_long_scale", 1))};
  const int64_t layers = read_layer_count(config, {"num_hidden_layers", "num_layers"});
  for (int64_t l = 0; l < layers; ++l) {
    const bool is_long = (l + 1) % kLongLayerPeriod == 0 || l == layers - 1;
    spec.layers.push_back({is_long ? long_rule : short_rule, true, !is_long});
  }
  spec.build = build_grug;
  return spec;
}

}  // namespace zerodrift
