#include "model/mixers/attention.h"

#include "ops/heads.h"

namespace zerodrift {

SelfAttention::SelfAttention(const Scope& scope, const ModelSpec& model, const AttentionSpec& spec)
    : PagedAttention(spec.heads, spec.rule),
      spec_(spec),
      qkv_(scope,
           {{"q_proj", spec.heads.heads * spec.heads.head_dim * (spec.output_gate ? 2 : 1)},
            {"k_proj", spec.heads.kv_heads * spec.heads.head_dim},
            {"v_proj", spec.heads.kv_heads * spec.heads.head_dim}},
           model.hidden, spec.qkv_bias),
      output_(scope, {{"o_proj", model.hidden}}, spec.heads.heads * spec.heads.head_dim,
              spec.output_bias) {
  if (spec.sinks) sinks_ = scope.declare({"sinks", 1, spec.heads.heads, Role::kVector});
  if (spec.qk_norm == QkNorm::kNone) return;
  const auto norm = [&](const char* name, int64_t heads) {
    const int64_t width = spec.heads.head_dim * (spec.qk_norm == QkNorm::kWhole ? heads : 1);
    return scope.norm(name, width, model.norm_epsilon, model.gains_from_one);
  };
  qk_norms_ = {norm("q_norm", spec.heads.heads), norm("k_norm", spec.heads.kv_heads)};
}

PagedAttention::Heads SelfAttention::project(const Pass& pass, const Var& x,
                                             const MixerContext& context) const {
  std::vector<Var> qkv = qkv_(pass, x);
  Var gate;
  if (spec_.output_gate) {
    const std::vector<Var> halves = split_heads(pass, qkv[0], {heads_.head_dim, heads_.head_dim});
    qkv[0] = halves[0];
    gate = halves[1];
  }
  for (size_t i = 0; i < 2; ++i) {
    if (qk_norms_) qkv[i] = rms_norm(pass, qkv[i], (*qk_norms_)[i]);
    if (!spec_.rope) continue;
    qkv[i] = rotate(pass, qkv[i],
                    {context.rope.at(spec_.rope.get()), context.rows.positions, heads_.head_dim});
  }
  return {qkv[0], qkv[1], qkv[2], gate};
}

Var SelfAttention::finish(const Pass& pass, const Var& y, const Var& /*x*/,
                          const Heads& heads) const {
  if (!spec_.output_gate) return output_(pass, y).front();
  return output_(pass, gated_activation(pass, {Activation::kSigmoid}, heads.gate, y)).front();
}

}  // namespace zerodrift
