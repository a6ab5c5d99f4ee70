// Gated activations: the functions of scalar.h, on vectors.

struct Tangents {
  Vec value;
  Vec slope;
};

HWY_INLINE Tangents self_gated(Vec g, Vec z, Vec growth) {
  const Vec s = sigmoid(z);
  return {g * s, s * fma(growth, all(1.0F) - s, all(1.0F))};
}

HWY_INLINE Tangents unscaled_activation(const Gate& gate, Vec g) {
  switch (gate.activation) {
    case Activation::kSigmoid: {
      const Vec s = sigmoid(g);
      return {s, s * (all(1.0F) - s)};
    }
    case Activation::kGelu:
      return self_gated(g, g * fma(all(scalar::kGeluCubic), g * g, all(scalar::kGeluLinear)),
                        g * fma(all(3 * scalar::kGeluCubic), g * g, all(scalar::kGeluLinear)));
    case Activation::kTanh: {
      const Vec t = tanh(all(gate.sharpness) * g);
      return {t, all(gate.sharpness) * fma(hn::Neg(t), t, all(1.0F))};
    }
    case Activation::kClampedSilu: {
      const auto over = g > all(gate.limit);
      const Vec m = hn::IfThenElse(over, all(gate.limit), g);
      const Tangents free = self_gated(m, all(gate.sharpness) * m, all(gate.sharpness) * m);
      return {free.value, hn::IfThenZeroElse(over, free.slope)};
    }
    default:
      return self_gated(g, g, g);
  }
}

HWY_INLINE Tangents activation(const Gate& gate, Vec g) {
  const Tangents unscaled = unscaled_activation(gate, g);
  return {all(gate.scale) * unscaled.value, all(gate.scale) * unscaled.slope};
}

// `clamped` in the lanes where the gate clamps x, and `free` in the others.
HWY_INLINE Vec if_clamped(const Gate& gate, Vec x, Vec clamped, Vec free) {
  if (gate.activation != Activation::kClampedSilu) return free;
  return hn::IfThenElse(hn::Abs(x) > all(gate.limit), clamped, free);
}

HWY_INLINE Vec gated_value(const Gate& gate, Vec x) {
  if (gate.activation != Activation::kClampedSilu) return x;
  return if_clamped(gate, x, hn::CopySign(all(gate.limit), x), x) + all(1.0F);
}

void CpuDevice::gated_activation(const GatedActivation& gated, const Tensor& y,
                                 Precision precision) {
  const int64_t width = y.cols() / gated.g.cols();
  const float* gates = gated.g.data();
  const float* x = gated.x.data();
  float* out = y.data();
  if (width > 1) {
    for_rows(gated.g.size(), width, [&](int64_t j) {
      scale_floats(scalar::activation(gated.gate, gates[j]).value, x + j * width, width,
                   out + j * width, precision);
    });
    return;
  }
  for_elements(y.size(), 4, [&](Range part, Scratch&) {
    const Gate gate = gated.gate;  // a copy, which no store can alias
    for_vectors(part, [&](int64_t i, int64_t n) {
      const Vec a = activation(gate, load(gates + i, n)).value;
      store(rounded(x != nullptr ? a * gated_value(gate, load(x + i, n)) : a, precision), out + i,
            n);
    });
  });
}

void CpuDevice::gated_activation_backward(const GatedActivation& gated, const Tensor& dy,
                                          const Tensor& dg, const Tensor& dx) {
  const int64_t width = dy.cols() / gated.g.cols();
  const float* gates = gated.g.data();
  const float* x = gated.x.data();
  if (width > 1) {
    for_rows(dg.size(), 2 * width, [&](int64_t j) {
      const float* d = dy.data() + j * width;
      const scalar::Tangent a = scalar::activation(gated.gate, gates[j]);
      dg.data()[j] = static_cast<float>(dot(d, x + j * width, width)) * a.slope;
      scale_floats(a.value, d, width, dx.data() + j * width, Precision::kFloat32);
    });
    return;
  }
  for_elements(dy.size(), 4, [&](Range part, Scratch&) {
    const Gate gate = gated.gate;
    for_vectors(part, [&](int64_t i, int64_t n) {
      const Tangents a = activation(gate, load(gates + i, n));
      Vec d = load(dy.data() + i, n);
      if (x != nullptr) {
        const Vec input = load(x + i, n);
        store(if_clamped(gate, input, zero(), a.value * d), dx.data() + i, n);
        d *= gated_value(gate, input);
      }
      store(d * a.slope, dg.data() + i, n);
    });
  });
}
