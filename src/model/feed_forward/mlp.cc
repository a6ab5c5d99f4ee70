#include "model/feed_forward/mlp.h"

namespace zerodrift {

Mlp::Mlp(const Scope& scope, int64_t hidden, const MlpSpec& spec)
    : gate_up_(scope, {{"gate_proj", spec.width}, {"up_proj", spec.width}}, hidden, spec.bias),
      down_(scope, {{"down_proj", hidden}}, spec.width, spec.bias),
      gate_(spec.gate) {}

Var Mlp::forward(const Pass& pass, const Var& x, const FeedForwardContext& /*context*/) const {
  std::vector<Var> gate_up = gate_up_(pass, x);
  const Var inner = gated_activation(pass, gate_, gate_up[0], gate_up[1]);
  gate_up.clear();
  return down_(pass, inner).front();
}

}  // namespace zerodrift
