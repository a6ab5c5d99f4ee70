#include <optional>

#include "model/network.h"

namespace zerodrift {
namespace {

class DecoderBlock : public Block {
 public:
  DecoderBlock(const Scope& scope, const ModelSpec& spec, const LayerSpec& layer)
      : residual_scale_(spec.residual_scale),
        attention_norm_(scope.norm("input_layernorm", spec.hidden, spec.norm_epsilon)),
        attention_(scope.in("self_attn"), spec),
        mlp_norm_(scope.norm("post_attention_layernorm", spec.hidden, spec.norm_epsilon)) {
    if (spec.qk_norm != QkNorm::kNone) {
      const auto norm = [&](const char* name, int64_t heads) {
        const int64_t width = spec.heads.head_dim * (spec.qk_norm == QkNorm::kWhole ? heads : 1);
        return scope.in("self_attn").norm(name, width, spec.norm_epsilon);
      };
      qk_norms_ = {norm("q_norm", spec.heads.heads), norm("k_norm", spec.heads.kv_heads)};
    }
    const Scope mlp = scope.in("mlp");
    if (!layer.sparse) {
      dense_.emplace(mlp, spec.hidden, spec.mlp_width, spec.mlp_bias);
      return;
    }
    experts_.emplace(mlp, spec);
    if (spec.moe.shared_width > 0) {
      dense_.emplace(mlp.in("shared_expert"), spec.hidden, spec.moe.shared_width);
      shared_gate_ = mlp.linear("shared_expert_gate", 1, spec.hidden);
    }
  }

  Heads before_attention(const Pass& pass, const Var& h, const Rotation& rotation) const override {
    Heads heads = attention_.split(pass, rms_norm(pass, h, attention_norm_));
    if (qk_norms_) {
      heads.q = rms_norm(pass, heads.q, qk_norms_->front());
      heads.k = rms_norm(pass, heads.k, qk_norms_->back());
    }
    heads.q = rotate(pass, heads.q, rotation);
    heads.k = rotate(pass, heads.k, rotation);
    return heads;
  }

  Var after_attention(const Pass& pass, const Var& h, const Heads& /*heads*/, const Var& y,
                      RouterObserver* observer) const override {
    const Var attended = add(pass, h, attention_.merge(pass, y), residual_scale_);
    const Var m = rms_norm(pass, attended, mlp_norm_);
    return add(pass, attended, feed_forward(pass, m, observer), residual_scale_);
  }

 private:
  Var feed_forward(const Pass& pass, const Var& m, RouterObserver* observer) const {
    Var dense = dense_ ? (*dense_)(pass, m) : Var{};
    if (!experts_) return dense;
    Var routed = (*experts_)(pass, m, observer);
    if (!dense_) return routed;
    const Var opening = linear(pass, m, shared_gate_, pass.precision);
    return add(pass, routed, gate(pass, Activation::kSigmoid, opening, dense));
  }

  float residual_scale_;
  RmsNorm attention_norm_;
  AttentionProjections attention_;
  std::optional<std::array<RmsNorm, 2>> qk_norms_;
  RmsNorm mlp_norm_;
  std::optional<Mlp> dense_;  // the layer's MLP, or its shared expert
  std::optional<RoutedExperts> experts_;
  Linear shared_gate_;
};

}  // namespace

Network build_decoder(const ModelSpec& spec, const Scope& scope) {
  Network network;
  network.enter = [factor = spec.embedding_scale](const Pass& pass, const Var& x) {
    return scale(pass, x, factor);
  };
  for (int64_t l = 0; l < std::ssize(spec.layers); ++l) {
    network.blocks.push_back(std::make_unique<DecoderBlock>(scope.layer(l), spec, spec.layers[l]));
  }
  network.leave = [norm = scope.norm("norm", spec.hidden, spec.norm_epsilon),
                   factor = spec.logit_scale](const Pass& pass, const Var& h) {
    return scale(pass, rms_norm(pass, h, norm), factor);
  };
  return network;
}

}  // namespace zerodrift
