// Ops whose every output row depends on that row alone.
#pragma once

#include "autograd/tape.h"

namespace zerodrift {

// a + scale * b
Var add(const Pass& pass, const Var& a, const Var& b, float scale = 1);

Var scale(const Pass& pass, const Var& x, float factor);

struct RmsNorm {
  ParameterId gain = kNoParameter;
  int64_t width = 0;  // each stretch of this many columns is normalised alone
  float epsilon = 0;
  bool gain_from_one = false;  // see Norm, for both
  float fixed_gain = 1;
};

Var rms_norm(const Pass& pass, const Var& x, const RmsNorm& norm);

// gate(g) * x; see GatedActivation.
Var gated_activation(const Pass& pass, const Gate& gate, const Var& g, const Var& x = {});

inline Var silu(const Pass& pass, const Var& x) {
  return gated_activation(pass, {Activation::kSilu}, x);
}

// The rotation's positions must outlive the tape.
Var rotate(const Pass& pass, const Var& x, const Rotation& rotation);

// Each head of y, less its component along the token's own value vector.
Var remove_value_component(const Pass& pass, const Var& y, const Var& v, int64_t head_dim);

}  // namespace zerodrift
