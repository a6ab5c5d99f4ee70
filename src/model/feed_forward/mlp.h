#pragma once

#include "model/feed_forward/feed_forward.h"
#include "model/projections.h"

namespace zerodrift {

// down(activation(gate x) * up x): SwiGLU, or one of its relatives.
class Mlp : public FeedForward {
 public:
  Mlp(const Scope& scope, int64_t hidden, const MlpSpec& spec);

  Var forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const override;

 private:
  Projections gate_up_;
  Projections down_;
  Gate gate_;
};

}  // namespace zerodrift
