#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

using scalar::rounded;

double dot(const float* a, const float* b, int64_t width) {
  return scalar::row_sum({0, width}, [&](int64_t i) { return a[i] * b[i]; });
}

float gained(const Norm& norm, int64_t column, float value) {
  if (!norm.gain) return value * norm.fixed_gain;
  const float gain = norm.gain.data()[column];
  return value * (norm.gain_from_one ? 1.0F + gain : gain);
}

}  // namespace

void ReferenceDevice::convert(const Tensor& from, const Tensor& to) {
  ZD_CHECK(from.size() == to.size() && from.dtype() != to.dtype());
  for (int64_t i = 0; i < to.size(); ++i) {
    if (to.dtype() == DType::kBfloat16) {
      to.data<uint16_t>()[i] = math::to_bfloat16(from.data()[i]);
    } else {
      to.data()[i] = math::from_bfloat16(from.data<uint16_t>()[i]);
    }
  }
}

void ReferenceDevice::add(const Tensor& a, float scale, const Tensor& b, const Tensor& out,
                          Precision precision) {
  for (int64_t i = 0; i < out.size(); ++i) {
    out.data()[i] = rounded(std::fma(scale, b.data()[i], a ? a.data()[i] : kNothing), precision);
  }
}

void ReferenceDevice::copy_columns(const ColumnCopy& copy) {
  for (int64_t r = 0; r < copy.to.rows(); ++r) {
    std::copy_n(copy.from.row(r) + copy.from_column, copy.width, copy.to.row(r) + copy.to_column);
  }
}

void ReferenceDevice::rms_norm(const Norm& norm, const Tensor& y, Precision precision) {
  const int64_t width = y.cols();
  for (int64_t r = 0; r < y.rows(); ++r) {
    const float* x = norm.x.row(r);
    const float scale = scalar::inverse_rms(dot(x, x, width), width, norm.epsilon);
    for (int64_t i = 0; i < width; ++i) {
      y.row(r)[i] = rounded(gained(norm, i, x[i] * scale), precision);
    }
  }
}

void ReferenceDevice::rms_norm_backward(const Norm& norm, const Tensor& dy, const Tensor& dx,
                                        const Tensor& gain_terms) {
  const int64_t width = dy.cols();
  for (int64_t r = 0; r < dy.rows(); ++r) {
    const float* x = norm.x.row(r);
    const float scale = scalar::inverse_rms(dot(x, x, width), width, norm.epsilon);
    const auto unit = [&](int64_t i) { return x[i] * scale; };
    const auto dunit = [&](int64_t i) { return gained(norm, i, dy.row(r)[i]); };
    const float mean = scalar::mean(
        scalar::row_sum({0, width}, [&](int64_t i) { return dunit(i) * unit(i); }), width);
    for (int64_t i = 0; i < width; ++i) {
      dx.row(r)[i] = scale * std::fma(unit(i), -mean, dunit(i));
      if (gain_terms) gain_terms.row(r)[i] = dy.row(r)[i] * unit(i);
    }
  }
}

void ReferenceDevice::gated_activation(const GatedActivation& gated, const Tensor& y,
                                       Precision precision) {
  const int64_t width = y.cols() / gated.g.cols();
  for (int64_t i = 0; i < y.size(); ++i) {
    const float a = scalar::activation(gated.gate, gated.g.data()[i / width]).value;
    y.data()[i] =
        rounded(gated.x ? a * scalar::gated(gated.gate, gated.x.data()[i]) : a, precision);
  }
}

void ReferenceDevice::gated_activation_backward(const GatedActivation& gated, const Tensor& dy,
                                                const Tensor& dg, const Tensor& dx) {
  const int64_t width = dy.cols() / gated.g.cols();
  for (int64_t j = 0; j < dg.size(); ++j) {
    const auto [a, slope] = scalar::activation(gated.gate, gated.g.data()[j]);
    const float* d = dy.data() + j * width;
    float da = d[0];
    if (gated.x) {
      const float* x = gated.x.data() + j * width;
      da = width == 1 ? d[0] * scalar::gated(gated.gate, x[0])
                      : static_cast<float>(dot(d, x, width));
      for (int64_t i = 0; i < width; ++i) {
        dx.data()[j * width + i] = scalar::is_clamped(gated.gate, x[i]) ? 0.0F : a * d[i];
      }
    }
    dg.data()[j] = da * slope;
  }
}

void ReferenceDevice::rotate(const Rotation& rotation, const Tensor& x, const Tensor& y,
                             Precision precision) {
  const int64_t pairs = rotation.table.cols() / 2;
  for (int64_t r = 0; r < x.rows(); ++r) {
    const float* angles = rotation.table.row(rotation.positions[r]);
    for (int64_t head = 0; head < x.cols(); head += rotation.head_dim) {
      const float* in = x.row(r) + head;
      float* out = y.row(r) + head;
      std::copy_n(in, rotation.head_dim, out);
      for (int64_t c = 0; c < pairs; ++c) {
        const float cos = angles[c];
        const float sin = rotation.inverse ? -angles[pairs + c] : angles[pairs + c];
        out[c] = rounded(std::fma(in[c], cos, -(in[pairs + c] * sin)), precision);
        out[pairs + c] = rounded(std::fma(in[pairs + c], cos, in[c] * sin), precision);
      }
    }
  }
}

void ReferenceDevice::remove_value_component(const ValueComponent& component, const Tensor& z,
                                             Precision precision) {
  const int64_t width = component.head_dim;
  const int64_t group = component.y.cols() / component.v.cols();
  for (int64_t head = 0; head < z.size() / width; ++head) {
    const float* y = component.y.data() + head * width;
    const float* v = component.v.data() + head / group * width;
    const float alpha = scalar::along(dot(y, v, width), dot(v, v, width));
    for (int64_t i = 0; i < width; ++i) {
      z.data()[head * width + i] = rounded(std::fma(-alpha, v[i], y[i]), precision);
    }
  }
}

void ReferenceDevice::remove_value_component_backward(const ValueComponent& component,
                                                      const Tensor& dz, const Tensor& dy,
                                                      const Tensor& dv) {
  const int64_t width = component.head_dim;
  const int64_t group = component.y.cols() / component.v.cols();
  clear(dv);
  for (int64_t head = 0; head < dz.size() / width; ++head) {
    const float* y = component.y.data() + head * width;
    const float* v = component.v.data() + head / group * width;
    const float* d = dz.data() + head * width;
    const float alpha = scalar::along(dot(y, v, width), dot(v, v, width));
    const float beta = scalar::along(dot(d, v, width), dot(v, v, width));
    for (int64_t i = 0; i < width; ++i) {
      dy.data()[head * width + i] = std::fma(-beta, v[i], d[i]);
      dv.data()[head / group * width + i] +=
          std::fma(-alpha, d[i], -beta * std::fma(-2.0F * alpha, v[i], y[i]));
    }
  }
}

void ReferenceDevice::rank_experts(const Tensor& logits, const Tensor& bias,
                                   const ExpertGroups& groups, const Tensor& ranking) {
  for (int64_t t = 0; t < logits.rows(); ++t) {
    for (int64_t e = 0; e < logits.cols(); ++e) {
      ranking.row(t)[e] = math::sigmoid(logits.row(t)[e]) + bias.data()[e];
    }
    scalar::keep_best_groups(ranking.row(t), logits.cols(), groups);
  }
}

void ReferenceDevice::route(const Routing& routing, Precision precision) {
  for (int64_t t = 0; t < routing.logits.rows(); ++t) scalar::route(routing, t, precision);
}

void ReferenceDevice::route_backward(const Routing& routing, const Tensor& dweights,
                                     const Tensor& dlogits) {
  for (int64_t t = 0; t < dlogits.rows(); ++t) {
    scalar::RouterRow(routing, t).write_gradient(dweights.row(t), dlogits.row(t));
  }
}

void ReferenceDevice::softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                                   const Tensor& dlogits) {
  for (int64_t t = 0; t < logits.rows(); ++t) {
    mean.data()[t] =
        scalar::softmax_mean(logits.row(t), values.row(t), logits.cols(), dlogits.row(t));
  }
}

void ReferenceDevice::combine(const Combination& combination, const Tensor& out,
                              Precision precision) {
  const auto& [source, rows, terms, weights, rows_on_device] = combination;
  for (int64_t t = 0; t < out.rows(); ++t) {
    for (int64_t i = 0; i < out.cols(); ++i) {
      float sum = kNothing;
      for (int64_t slot = t * terms; slot < (t + 1) * terms; ++slot) {
        sum = std::fma(weights ? weights.data()[slot] : 1.0F, source.row(rows[slot])[i], sum);
      }
      out.row(t)[i] = rounded(sum, precision);
    }
  }
}

void ReferenceDevice::combine_backward(const Combination& combination, const Tensor& dout,
                                       const Tensor& dsource, const Tensor& dweights) {
  const auto& [source, rows, terms, weights, rows_on_device] = combination;
  for (int64_t slot = 0; slot < std::ssize(rows); ++slot) {
    const float* d = dout.row(slot / terms);
    dweights.data()[slot] = static_cast<float>(dot(d, source.row(rows[slot]), dout.cols()));
    for (int64_t i = 0; i < dout.cols(); ++i) {
      dsource.row(rows[slot])[i] = weights.data()[slot] * d[i];
    }
  }
}

void ReferenceDevice::add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) {
  for (size_t list = 0; list < lists.targets.size(); ++list) {
    for (int64_t i = 0; i < out.cols(); ++i) {
      float sum = 0;
      for (int32_t j = lists.offsets[list]; j < lists.offsets[list + 1]; ++j) {
        sum += source.row(lists.sources[j])[i];
      }
      out.row(lists.targets[list])[i] += sum;
    }
  }
}

}  // namespace zerodrift
