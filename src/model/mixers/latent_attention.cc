#include "model/mixers/latent_attention.h"

#include <algorithm>

#include "ops/heads.h"

namespace zerodrift {
namespace {

// transformers uses this for the latent vectors' norms, whatever rms_norm_eps says.
constexpr float kLatentEpsilon = 1e-6F;

int64_t rotary_dim(const LatentAttentionSpec& spec) {
  return 2 * std::ssize(spec.rope->frequencies);
}

int64_t key_dim(const LatentAttentionSpec& spec) { return spec.plain_dim + rotary_dim(spec); }

Projections::Output first_query_step(const LatentAttentionSpec& spec) {
  if (spec.query_rank > 0) return {"q_a_proj", spec.query_rank};
  return {"q_proj", spec.heads * key_dim(spec)};
}

}  // namespace

LatentAttention::LatentAttention(const Scope& scope, const ModelSpec& model,
                                 const LatentAttentionSpec& spec)
    : PagedAttention({spec.heads, spec.heads, std::max(key_dim(spec), spec.value_dim)},
                     {spec.scale}),
      spec_(spec),
      query_down_(scope, {first_query_step(spec)}, model.hidden, spec.bias && spec.query_rank > 0),
      kv_down_(scope, {{"kv_a_proj_with_mqa", spec.kv_rank + rotary_dim(spec)}}, model.hidden,
               spec.bias),
      kv_up_{scope.norm("kv_a_layernorm", spec.kv_rank, kLatentEpsilon),
             {scope,
              {{"kv_b_proj", spec.heads * (spec.plain_dim + spec.value_dim)}},
              spec.kv_rank,
              false}},
      output_(scope, {{"o_proj", model.hidden}}, spec.heads * spec.value_dim, spec.bias) {
  if (spec.query_rank == 0) return;
  query_up_ = {scope.norm("q_a_layernorm", spec.query_rank, kLatentEpsilon),
               {scope, {{"q_b_proj", spec.heads * key_dim(spec)}}, spec.query_rank, false}};
}

// Queries and keys are reordered alike, so interleaved pairs need not be put back.
Var LatentAttention::rotated(const Pass& pass, const Var& x, const MixerContext& context) const {
  const int64_t width = rotary_dim(spec_);
  const Var halves = spec_.interleaved
                         ? join_heads(pass, split_heads(pass, x, {1, 1}), x.value.cols() / width)
                         : x;
  return rotate(pass, halves, {context.rope.at(spec_.rope.get()), context.rows.positions, width});
}

PagedAttention::Heads LatentAttention::project(const Pass& pass, const Var& x,
                                               const MixerContext& context) const {
  const int64_t heads = spec_.heads;
  const auto padded = [&](const Var& part) {
    return resize_heads(pass, part, heads, heads_.head_dim);
  };
  const auto whole = [&](const Var& plain, const Var& rotary) {
    return padded(join_heads(pass, {plain, rotary}, heads));
  };

  Var q = query_down_(pass, x).front();
  if (query_up_) q = (*query_up_)(pass, q);
  std::vector<Var> parts = split_heads(pass, q, {spec_.plain_dim, rotary_dim(spec_)});
  q = whole(parts[0], rotated(pass, parts[1], context));

  parts = split_heads(pass, kv_down_(pass, x).front(), {spec_.kv_rank, rotary_dim(spec_)});
  const Var rotary_key = repeat_heads(pass, rotated(pass, parts[1], context), 1, heads);
  parts = split_heads(pass, kv_up_(pass, parts[0]), {spec_.plain_dim, spec_.value_dim});
  return {q, whole(parts[0], rotary_key), padded(parts[1])};
}

Var LatentAttention::finish(const Pass& pass, const Var& y, const Var& /*x*/,
                            const Heads& /*heads*/) const {
  return output_(pass, resize_heads(pass, y, spec_.heads, spec_.value_dim)).front();
}

}  // namespace zerodrift
