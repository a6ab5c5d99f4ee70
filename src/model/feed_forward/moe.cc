#include "model/feed_forward/moe.h"

namespace zerodrift {
namespace {

const RouterRule& checked_rule(const MoeSpec& moe) {
  check_experts(moe);
  return moe.router;
}

Linear declare_router(const Scope& scope, int64_t hidden, const MoeSpec& moe) {
  Linear router{scope.declare({"gate.weight", moe.router.experts, hidden, Role::kFullMatrix})};
  if (moe.bias) router.bias = scope.declare({"gate.bias", 1, moe.router.experts, Role::kBias});
  return router;
}

ParameterId declare_correction(const Scope& scope, int64_t experts) {
  return scope.declare({.name = "gate.e_score_correction_bias",
                        .cols = experts,
                        .role = Role::kBias,
                        .trained = false,
                        .buffer = true});
}

void check_groups(const ExpertGroups& groups, int64_t experts, int64_t active) {
  if (groups.count > ExpertGroups::kMost || experts % groups.count != 0 ||
      experts < 2 * groups.count) {
    fail(
        "n_group is {}, but must be at most {}, and cut the {} routed experts into equal groups of "
        "2 or more",
        groups.count, ExpertGroups::kMost, experts);
  }
  if (groups.kept > groups.count)
    fail("topk_group is {}, but n_group is only {}", groups.kept, groups.count);
  if (const int64_t open = groups.kept * (experts / groups.count); active > open) {
    fail("num_experts_per_tok is {}, but the topk_group best groups hold only {} experts", active,
         open);
  }
}

}  // namespace

void check_experts(const MoeSpec& moe) {
  const auto [experts, active] = std::pair(moe.router.experts, moe.router.active);
  if (experts < 1) fail("a sparse layer needs at least 1 routed expert, not {}", experts);
  if (active < 1 || active > experts) {
    fail("num_experts_per_tok is {}, but must be from 1 to the {} routed experts", active, experts);
  }
  if (moe.router.groups) check_groups(*moe.router.groups, experts, active);
  if (moe.width < 1) fail("the experts' width is {}, but must be at least 1", moe.width);
  if (moe.shared_width < 0) {
    fail("the shared expert's width is {}, but must be at least 0", moe.shared_width);
  }
}

RoutedExperts::RoutedExperts(const Scope& scope, int64_t hidden, const MoeSpec& spec,
                             ParameterId router_bias)
    : rule_(checked_rule(spec)),
      router_(declare_router(scope, hidden, spec)),
      router_bias_(rule_.groups ? declare_correction(scope, rule_.experts) : router_bias),
      experts_(scope.experts(rule_.experts), hidden, {spec.width, spec.bias, spec.gate}) {}

Var RoutedExperts::forward(const Pass& pass, const Var& x,
                           const FeedForwardContext& context) const {
  const Var logits = linear(pass, x, router_, Precision::kFloat32);
  if (!context.route_margins.empty()) {
    lower_to_margins(pass, logits.value, router_bias_, rule_, context.route_margins);
  }
  const auto experts = [this](const Pass& by_expert, const Var& rows) {
    return experts_.forward(by_expert, rows, {});
  };
  if (pass.tape == nullptr && context.observer == nullptr && context.dispatcher == nullptr) {
    return mix_experts(pass, x, logits, router_bias_, rule_, experts);
  }
  const Routes routes = route(pass, logits, router_bias_, rule_);
  if (context.observer != nullptr) context.observer->observe(pass, logits, *routes.assignment);
  const Var outputs =
      apply_experts(pass, dispatch(pass, x, routes), routes, experts, context.dispatcher);
  return combine(pass, outputs, routes);
}

Moe::Moe(const Scope& scope, int64_t hidden, const MoeSpec& spec) : routed_(scope, hidden, spec) {
  if (spec.shared_width == 0) return;
  shared_.emplace(scope.in(spec.shared_gate ? "shared_expert" : "shared_experts"), hidden,
                  MlpSpec{spec.shared_width});
  if (spec.shared_gate) shared_gate_ = scope.linear("shared_expert_gate", 1, hidden);
}

// The order of the three uses of x is the order in which their gradients add up, so it is fixed.
Var Moe::forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const {
  if (!shared_) return routed_.forward(pass, x, context);
  const Var shared = shared_->forward(pass, x, context);
  const Var routed = routed_.forward(pass, x, context);
  if (!shared_gate_) return add(pass, routed, shared);
  const Var gate = linear(pass, x, *shared_gate_, pass.precision);
  return add(pass, routed, gated_activation(pass, {Activation::kSigmoid}, gate, shared));
}

}  // namespace zerodrift
