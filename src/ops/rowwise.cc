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
  const auto arguments = [norm](const Pass& p, const Tensor& input) {
    return Norm{input.reshaped(norm.width),
                norm.gain == kNoParameter ? Tensor() : p.weights[norm.gain].vector, norm.epsilon,
                norm.gain_from_one, norm.fixed_gain};
  };
  const auto compute = [pass, arguments](const Tensor& input) {
    const Norm args = arguments(pass, input);
    const Tensor out = pass.device.empty_like(args.x);
    pass.device.rms_norm(args, out, pass.precision);
    return out.reshaped(input.cols());
  };
  Var y = pass.track(compute(x.value));
  if (pass.tape == nullptr) return y;
  const Saved saved_x = pass.save(x);
  y.recompute = [compute, saved_x] { return compute(saved_x()); };
  pass.on_backward(
      y, [arguments, saved_x, norm, slot = x.gradient](const Pass& p, const Tensor& dy) {
        const Norm args = arguments(p, saved_x());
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

Var gated_activation(const Pass& pass, const Gate& gate, const Var& g, const Var& x) {
  const auto compute = [pass](const GatedActivation& args) {
    Tensor out = pass.device.empty_like(args.x ? args.x : args.g);
    pass.device.gated_activation(args, out, pass.precision);
    return out;
  };
  Var y = pass.track(compute({gate, g.value, x.value}));
  if (pass.tape == nullptr) return y;
  const auto saved = [gate, saved_g = pass.save(g), saved_x = pass.save(x)] {
    return GatedActivation{gate, saved_g(), saved_x()};
  };
  y.recompute = [compute, saved] { return compute(saved()); };
  pass.on_backward(
      y, [saved, g_slot = g.gradient, x_slot = x.gradient](const Pass& p, const Tensor& dy) {
        const GatedActivation args = saved();
        Tensor dg = p.device.empty_like(args.g);
        Tensor dx = args.x ? p.device.empty_like(args.x) : Tensor();
        p.device.gated_activation_backward(args, dy, dg, dx);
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

Var remove_value_component(const Pass& pass, const Var& y, const Var& v, int64_t head_dim) {
  Var z = pass.track(pass.device.empty_like(y.value));
  pass.device.remove_value_component({y.value, v.value, head_dim}, z.value, pass.precision);
  if (pass.tape == nullptr) return z;
  pass.on_backward(z, [head_dim, saved_y = pass.save(y), saved_v = pass.save(v),
                       y_slot = y.gradient, v_slot = v.gradient](const Pass& p, const Tensor& dz) {
    const ValueComponent args{saved_y(), saved_v(), head_dim};
    Tensor dy = p.device.empty_like(args.y);
    Tensor dv = p.device.empty_like(args.v);
    p.device.remove_value_component_backward(args, dz, dy, dv);
    p.add_gradient(y_slot, std::move(dy));
    p.add_gradient(v_slot, std::move(dv));
  });
  return z;
}

}  // namespace zerodrift
