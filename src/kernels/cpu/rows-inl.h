// Kernels that work on one row, or one element, at a time.

HWY_INLINE Vec gained(const Norm& norm, int64_t i, int64_t n, Vec value) {
  if (!norm.gain) return value * all(norm.fixed_gain);
  const Vec gain = load(norm.gain.data() + i, n);
  return value * (norm.gain_from_one ? all(1.0F) + gain : gain);
}

// y = scale * x
HWY_INLINE void scale_floats(float scale, const float* x, int64_t size, float* y,
                             Precision precision) {
  for_vectors({0, size}, [&](int64_t i, int64_t n) {
    store(rounded(all(scale) * load(x + i, n), precision), y + i, n);
  });
}

void CpuDevice::convert(const Tensor& from, const Tensor& to) {
  ZD_CHECK(from.size() == to.size() && from.dtype() != to.dtype());
  for_elements(to.size(), 1, [&](Range part, Scratch&) {
    if (to.dtype() == DType::kBfloat16) {
      copy_floats(from.data() + part.begin, part.size(), to.data<uint16_t>() + part.begin);
    } else {
      copy_floats(from.data<uint16_t>() + part.begin, part.size(), to.data() + part.begin);
    }
  });
}

void CpuDevice::add(const Tensor& a, float scale, const Tensor& b, const Tensor& out,
                    Precision precision) {
  for_elements(out.size(), 1, [&](Range part, Scratch&) {
    const float* left = a.data();
    const float* right = b.data();
    float* sum = out.data();
    for_vectors(part, [&](int64_t i, int64_t n) {
      const Vec start = left != nullptr ? load(left + i, n) : all(-0.0F);
      store(rounded(fma(all(scale), load(right + i, n), start), precision), sum + i, n);
    });
  });
}

void CpuDevice::copy_columns(const ColumnCopy& copy) {
  const View<float> from = view(copy.from).at(0, copy.from_column);
  const View<float> to = view(copy.to).at(0, copy.to_column);
  const int64_t width = copy.width;
  for_rows(copy.to.rows(), width, [&](int64_t r) {
    if (width == 1) {
      *to.row(r) = *from.row(r);
    } else {
      copy_floats(from.row(r), width, to.row(r));
    }
  });
}

void CpuDevice::rms_norm(const Norm& norm, const Tensor& y, Precision precision) {
  const int64_t width = y.cols();
  for_rows(y.rows(), 2 * width, [&](int64_t r) {
    const float* x = norm.x.row(r);
    float* out = y.row(r);
    const Vec scale = all(scalar::inverse_rms(dot(x, x, width), width, norm.epsilon));
    for_vectors({0, width}, [&](int64_t i, int64_t n) {
      store(rounded(gained(norm, i, n, load(x + i, n) * scale), precision), out + i, n);
    });
  });
}

void CpuDevice::rms_norm_backward(const Norm& norm, const Tensor& dy, const Tensor& dx,
                                  const Tensor& gain_terms) {
  const int64_t width = dy.cols();
  for_rows(dy.rows(), 4 * width, [&](int64_t r) {
    const float* x = norm.x.row(r);
    const float* d = dy.row(r);
    const Vec scale = all(scalar::inverse_rms(dot(x, x, width), width, norm.epsilon));
    const auto unit = [&](int64_t i, int64_t n) { return load(x + i, n) * scale; };
    const auto dunit = [&](int64_t i, int64_t n) { return gained(norm, i, n, load(d + i, n)); };
    const float mean = scalar::mean(
        row_sum({0, width}, [&](int64_t i, int64_t n) { return dunit(i, n) * unit(i, n); }), width);
    for_vectors({0, width}, [&](int64_t i, int64_t n) {
      store(scale * fma(unit(i, n), all(-mean), dunit(i, n)), dx.row(r) + i, n);
      if (gain_terms) store(load(d + i, n) * unit(i, n), gain_terms.row(r) + i, n);
    });
  });
}

void CpuDevice::rotate(const Rotation& rotation, const Tensor& x, const Tensor& y,
                       Precision precision) {
  const int64_t pairs = rotation.table.cols() / 2;
  for_rows(x.rows(), 2 * x.cols(), [&](int64_t r) {
    const float* angles = rotation.table.row(rotation.positions[r]);
    for (int64_t head = 0; head < x.cols(); head += rotation.head_dim) {
      const float* in = x.row(r) + head;
      float* out = y.row(r) + head;
      for_vectors({0, pairs}, [&](int64_t c, int64_t n) {
        const Vec cos = load(angles + c, n);
        const Vec forward = load(angles + pairs + c, n);
        const Vec sin = rotation.inverse ? hn::Neg(forward) : forward;
        const Vec first = load(in + c, n);
        const Vec second = load(in + pairs + c, n);
        store(rounded(fma(first, cos, hn::Neg(second * sin)), precision), out + c, n);
        store(rounded(fma(second, cos, first * sin), precision), out + pairs + c, n);
      });
      copy_floats(in + 2 * pairs, rotation.head_dim - 2 * pairs, out + 2 * pairs);
    }
  });
}

void CpuDevice::remove_value_component(const ValueComponent& component, const Tensor& z,
                                       Precision precision) {
  const int64_t width = component.head_dim;
  const int64_t group = component.y.cols() / component.v.cols();
  for_rows(z.size() / width, 4 * width, [&](int64_t head) {
    const float* y = component.y.data() + head * width;
    const float* v = component.v.data() + head / group * width;
    const Vec against = all(-scalar::along(dot(y, v, width), dot(v, v, width)));
    for_vectors({0, width}, [&](int64_t i, int64_t n) {
      store(rounded(fma(against, load(v + i, n), load(y + i, n)), precision),
            z.data() + head * width + i, n);
    });
  });
}

void CpuDevice::remove_value_component_backward(const ValueComponent& component, const Tensor& dz,
                                                const Tensor& dy, const Tensor& dv) {
  const int64_t width = component.head_dim;
  const int64_t group = component.y.cols() / component.v.cols();
  for_rows(dv.size() / width, 4 * group * width, [&](int64_t kv_head) {
    const float* v = component.v.data() + kv_head * width;
    float* sum = dv.data() + kv_head * width;
    const double squares = dot(v, v, width);
    std::fill_n(sum, width, 0.0F);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const float* y = component.y.data() + head * width;
      const float* d = dz.data() + head * width;
      const float alpha = scalar::along(dot(y, v, width), squares);
      const float beta = scalar::along(dot(d, v, width), squares);
      for_vectors({0, width}, [&](int64_t i, int64_t n) {
        const Vec value = load(v + i, n);
        store(fma(all(-beta), value, load(d + i, n)), dy.data() + head * width + i, n);
        const Vec mirrored = fma(all(-2.0F * alpha), value, load(y + i, n));
        store(load(sum + i, n) + fma(all(-alpha), load(d + i, n), all(-beta) * mirrored), sum + i,
              n);
      });
    }
  });
}
