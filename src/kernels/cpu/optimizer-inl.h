// Passes over a whole model: digests, the gradient norm and AdamW.

// One tensor's AdamW update, a vector at a time.
class AdamUpdate {
 public:
  struct Values {
    Vec old_weight;
    Vec weight;
    Vec first_moment;
    Vec second_moment;
  };

  AdamUpdate(const AdamStep& step, const AdamTensors& tensors)
      : step_(step),
        decay_(tensors.decay),
        weight_(tensors.weight.data()),
        gradient_(tensors.gradient.data()),
        first_(tensors.first_moment.data()),
        second_(tensors.second_moment.data()) {}

  HWY_INLINE Values compute(int64_t i, int64_t n) const {
    const Vec w = load(weight_ + i, n);
    const Vec g = load(gradient_ + i, n) * all(step_.gradient_scale);
    const Vec old_m = load(first_ + i, n);
    const Vec m = fma(all(step_.first_rate), g - old_m, old_m);
    const Vec v = fma(all(step_.second_rate), g * g, all(step_.second_keep) * load(second_ + i, n));
    const Vec direction = m / fma(hn::Sqrt(v), all(step_.root_scale), all(step_.epsilon));
    return {w, w - fma(all(step_.step_size), direction, all(decay_) * w), m, v};
  }

  HWY_INLINE void commit(int64_t i, int64_t n) const {
    const Values next = compute(i, n);
    store(next.weight, weight_ + i, n);
    store(next.first_moment, first_ + i, n);
    store(next.second_moment, second_ + i, n);
    store(zero(), gradient_ + i, n);
  }

 private:
  AdamStep step_;
  float decay_;
  float* weight_;
  float* gradient_;
  float* first_;
  float* second_;
};

std::vector<int64_t> sizes_of(std::span<const Tensor> tensors) {
  std::vector<int64_t> sizes;
  for (const Tensor& tensor : tensors) sizes.push_back(tensor.size());
  return sizes;
}

std::vector<int64_t> sizes_of(std::span<const AdamTensors> tensors) {
  std::vector<int64_t> sizes;
  for (const AdamTensors& tensor : tensors) sizes.push_back(tensor.weight.size());
  return sizes;
}

std::vector<Digest> CpuDevice::leaf_digests(std::span<const Tensor> tensors) {
  return map_leaves<Digest>(sizes_of(tensors), [&](int64_t t, Range leaf) {
    return Digest::of(std::as_bytes(std::span(tensors[t].data() + leaf.begin, leaf.size())));
  });
}

std::vector<double> CpuDevice::leaf_squares(std::span<const Tensor> tensors) {
  return map_leaves<double>(sizes_of(tensors), [&](int64_t t, Range leaf) {
    const float* x = tensors[t].data() + leaf.begin;
    return dot(x, x, leaf.size());
  });
}

std::vector<double> CpuDevice::try_adamw(const AdamStep& step,
                                         std::span<const AdamTensors> tensors) {
  return map_leaves<double>(sizes_of(tensors), [&](int64_t t, Range leaf) {
    const AdamUpdate update(step, tensors[t]);
    return row_sum(leaf, [&](int64_t i, int64_t n) {
      const AdamUpdate::Values next = update.compute(i, n);
      const Vec change = next.weight - next.old_weight;
      return fma(next.second_moment, zero(), change * change);
    });
  });
}

void CpuDevice::adamw(const AdamStep& step, std::span<const AdamTensors> tensors) {
  map_leaves<char>(sizes_of(tensors), [&](int64_t t, Range leaf) {
    const AdamUpdate update(step, tensors[t]);
    for_vectors(leaf, [&](int64_t i, int64_t n) { update.commit(i, n); });
    return char{};
  });
}
