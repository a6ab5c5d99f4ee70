#include "model/layers.h"

namespace zerodrift {
namespace {

const RouterRule& checked_rule(const MoeSpec& moe) {
  check_experts(moe);
  return moe.router;
}

}  // namespace

AttentionProjections::AttentionProjections(const Scope& scope, const ModelSpec& spec) {
  const int64_t queries = spec.heads.heads * spec.heads.head_dim;
  const int64_t keys = spec.heads.kv_heads * spec.heads.head_dim;
  qkv_ = {scope.linear("q_proj", queries, spec.hidden, spec.qkv_bias),
          scope.linear("k_proj", keys, spec.hidden, spec.qkv_bias),
          scope.linear("v_proj", keys, spec.hidden, spec.qkv_bias)};
  output_ = scope.linear("o_proj", spec.hidden, queries, spec.output_bias);
}

Heads AttentionProjections::split(const Pass& pass, const Var& x) const {
  const std::vector<Var> qkv = linear(pass, x, qkv_, pass.precision);
  return {qkv[0], qkv[1], qkv[2], x};
}

Var AttentionProjections::merge(const Pass& pass, const Var& y) const {
  return linear(pass, y, output_, pass.precision);
}

Mlp::Mlp(const Scope& scope, int64_t hidden, int64_t width, bool bias)
    : gate_up_{scope.linear("gate_proj", width, hidden, bias),
               scope.linear("up_proj", width, hidden, bias)},
      down_(scope.linear("down_proj", hidden, width, bias)) {}

Var Mlp::operator()(const Pass& pass, const Var& x) const {
  std::vector<Var> gate_up = linear(pass, x, gate_up_, pass.precision);
  const Var inner = gate(pass, Activation::kSilu, gate_up[0], gate_up[1]);
  gate_up.clear();
  return linear(pass, inner, down_, pass.precision);
}

void check_experts(const MoeSpec& moe) {
  const auto [experts, active] = std::pair(moe.router.experts, moe.router.active);
  if (experts < 1) fail("a sparse layer needs at least 1 routed expert, not {}", experts);
  if (active < 1 || active > experts) {
    fail("num_experts_per_tok is {}, but must be from 1 to the {} routed experts", active, experts);
  }
  if (moe.width < 1) fail("the experts' width is {}, but must be at least 1", moe.width);
  if (moe.shared_width < 0) {
    fail("the shared expert's width is {}, but must be at least 0", moe.shared_width);
  }
}

RoutedExperts::RoutedExperts(const Scope& scope, const ModelSpec& spec, ParameterId router_bias)
    : rule_(checked_rule(spec.moe)),
      router_{scope.declare({"gate.weight", rule_.experts, spec.hidden, Role::kFullMatrix})},
      router_bias_(router_bias),
      experts_(scope.experts(rule_.experts), spec.hidden, spec.moe.width) {}

Var RoutedExperts::operator()(const Pass& pass, const Var& x, RouterObserver* observer) const {
  const Var logits = linear(pass, x, router_, Precision::kFloat32);
  const Routes routes = route(pass, logits, router_bias_, rule_);
  if (observer != nullptr) observer->observe(pass, logits, *routes.assignment);
  Pass by_expert = pass;
  by_expert.segments = routes.assignment->segments;
  return combine(pass, experts_(by_expert, dispatch(pass, x, routes)), routes);
}

}  // namespace zerodrift
