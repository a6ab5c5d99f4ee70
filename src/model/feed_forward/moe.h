#pragma once

#include <optional>

#include "model/feed_forward/mlp.h"

namespace zerodrift {

// Throws InputError unless there is at least one routed expert, from one to all are active,
// and any groups fit them.
void check_experts(const MoeSpec& moe);

// A router, and the experts that it chooses among.
class RoutedExperts : public FeedForward {
 public:
  // `router_bias` steers the choice of experts. A router with groups declares its own.
  RoutedExperts(const Scope& scope, int64_t hidden, const MoeSpec& spec,
                ParameterId router_bias = kNoParameter);

  Var forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const override;

 private:
  RouterRule rule_;
  Linear router_;
  ParameterId router_bias_;
  Mlp experts_;
};

// Routed experts and, if the spec has one, a shared expert.
class Moe : public FeedForward {
 public:
  Moe(const Scope& scope, int64_t hidden, const MoeSpec& spec);

  Var forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const override;

 private:
  RoutedExperts routed_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace zerodrift
