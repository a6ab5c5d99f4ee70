#include "model/layers.h"

namespace zerodrift {
namespace {

const RouterRule& checked_rule(const MoeSpec& moe) {
  check_experts(moe);
  return moe.router;
}

}  // namespace

AttentionProjections::AttentionProjections(const Scope& scope, const ModelSpec& spec)
    : qkv_(scope,
           {{"q_proj", spec.heads.heads * spec.heads.head_dim},
            {"k_proj", spec.heads.kv_heads * spec.heads.head_dim},
            {"v_proj", spec.heads.kv_heads * spec.heads.head_dim}},
           spec.hidden, spec.qkv_bias),
      output_(scope, {{"o_proj", spec.hidden}}, spec.heads.heads * spec.heads.head_dim,
              spec.output_bias) {}

Heads AttentionProjections::split(const Pass& pass, const Var& x) const {
  const std::vector<Var> qkv = qkv_(pass, x);
  return {qkv[0], qkv[1], qkv[2], x};
}

Var AttentionProjections::merge(const Pass& pass, const Var& y) const {
  return output_(pass, y).front();
}

Mlp::Mlp(const Scope& scope, int64_t hidden, int64_t width, bool bias)
    : gate_up_(scope, {{"gate_proj", width}, {"up_proj", width}}, hidden, bias),
      down_(scope, {{"down_proj", hidden}}, width, bias) {}

Var Mlp::operator()(const Pass& pass, const Var& x) const {
  std::vector<Var> gate_up = gate_up_(pass, x);
  const Var inner = gate(pass, Activation::kSilu, gate_up[0], gate_up[1]);
  gate_up.clear();
  return down_(pass, inner).front();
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
  const Var outputs = apply_experts(pass, dispatch(pass, x, routes), routes, std::cref(experts_));
  return combine(pass, outputs, routes);
}

}  // namespace zerodrift
