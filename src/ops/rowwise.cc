#include "ops/rowwise.h"

namespace zerodrift {
namespace {

Tensor scaled_gradient(const Pass& pass, const Tensor& dy, float factor) {
  if (factor == 1) return dy;
  Tensor dx = pass.device.empty_like(dy);
  pass.device.add({}, factor, dy, dx, Precision::kFloat32);
  return dx;
}

}  // namespace

Var add(const Pass& pass, const Var& a, const Var& b, float scale) {
  Var y = pass.track(pass.device.empty_like(b.value));
  pass.device.add(a.value, scale, b.value, y.value, pass.precision);
  pass.on_backward(y, [da = a.gradient, db = b.gradient, scale](const Pass& p, const Tensor& dy) {
    if (da) p.add_gradient(da, dy);
    p.add_gradient(db, scaled_gradient(p, dy, scale));
  });
  return y;
}

Var scale(const Pass& pass, const Var& x, float factor) {
  return factor == 1 ? x : add(pass, {}, x, factor);
}

Var rms_norm(const Pass& pass, const Var& x, const RmsNorm& norm) {
  const Norm args{x.value.reshaped(norm.width),
                  norm.gain == kNoParameter ? Tensor() : pass.weights[norm.gain].vector,
                  norm.epsilon};
  Var y = pass.track_remade([pass, args, cols = x.value.cols()] {
    const Tensor out = pass.device.empty_like(args.x);
    pass.device.rms_norm(args, out, pass.precision);
    return out.reshaped(cols);
  });
  pass.on_backward(y, [args, norm, slot = x.gradient](const Pass& p, const Tensor& dy) {
    const bool trained = norm.gain != kNoParameter && p.gradients->trains(norm.gain);
    Tensor dx = p.device.empty_like(dy);
    const Tensor terms = trained ? p.device.empty_like(args.x) : Tensor();
    p.device.rms_norm_backward(args, dy.reshaped(norm.width), dx.reshaped(norm.width), terms);
    if (trained) {
      const int64_t parts = dy.cols() / norm.width;
      std::vector<RowRun> runs = p.segments->front().runs;
      for (RowRun& run : runs) run.rows = {run.rows.begin * parts, run.rows.end * parts};
      const GradientTerm term{norm.gain, Tensor(), terms, runs};
      p.gradients->accumulate({&term, 1});
    }
    p.add_gradient(slot, std::move(dx));
  });
  return y;
}

Var gate(const Pass& pass, Activation activation, const Var& g, const Var& x, float scale) {
  const Gate args{activation, scale, g.value, x.value};
  Var y = pass.track_remade([pass, args] {
    Tensor out = pass.device.empty_like(args.x ? args.x : args.g);
    pass.device.gate(args, out, pass.precision);
    return out;
  });
  pass.on_backward(
      y, [args, g_slot = g.gradient, x_slot = x.gradient](const Pass& p, const Tensor& dy) {
        Tensor dg = p.device.empty_like(args.g);
        Tensor dx = args.x ? p.device.empty_like(args.x) : Tensor();
        p.device.gate_backward(args, dy, dg, dx);
        p.add_gradient(g_slot, std::move(dg));
        if (args.x) p.add_gradient(x_slot, std::move(dx));
      });
  return y;
}

Var rotate(const Pass& pass, const Var& x, const Rotation& rotation) {
  Var y = pass.track(pass.device.empty_like(x.value));
  pass.device.rotate(rotation, x.value, y.value, pass.precision);
  Rotation inverse = rotation;
  inverse.inverse = true;
  pass.on_backward(y, [inverse, slot = x.gradient](const Pass& p, const Tensor& dy) {
    Tensor dx = p.device.empty_like(dy);
    p.device.rotate(inverse, dy, dx, Precision::kFloat32);
    p.add_gradient(slot, std::move(dx));
  });
  return y;
}

Var reject(const Pass& pass, const Var& y, const Var& v, int64_t head_dim) {
  const Rejection args{y.value, v.value, head_dim};
  Var z = pass.track(pass.device.empty_like(y.value));
  pass.device.reject(args, z.value, pass.precision);
  pass.on_backward(
      z, [args, y_slot = y.gradient, v_slot = v.gradient](const Pass& p, const Tensor& dz) {
        Tensor dy = p.device.empty_like(args.y);
        Tensor dv = p.device.empty_like(args.v);
        p.device.reject_backward(args, dz, dy, dv);
        p.add_gradient(y_slot, std::move(dy));
        p.add_gradient(v_slot, std::move(dv));
      });
  return z;
}

}  // namespace zerodrift
