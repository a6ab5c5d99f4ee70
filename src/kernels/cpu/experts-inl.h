// Routing, and the ordered gathers that stand in for scatter-adds.

void CpuDevice::route(const Routing& routing, Precision precision) {
  for_rows(routing.logits.rows(), 32 * routing.logits.cols(),
           [&](int64_t t) { scalar::route(routing, t, precision); });
}

void CpuDevice::route_backward(const Routing& routing, const Tensor& dweights,
                               const Tensor& dlogits) {
  for_rows(dlogits.rows(), 32 * dlogits.cols(), [&](int64_t t) {
    scalar::RouterRow(routing, t).write_gradient(dweights.row(t), dlogits.row(t));
  });
}

void CpuDevice::softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                             const Tensor& dlogits) {
  for_rows(logits.rows(), 64 * logits.cols(), [&](int64_t t) {
    mean.data()[t] =
        scalar::softmax_mean(logits.row(t), values.row(t), logits.cols(), dlogits.row(t));
  });
}

void CpuDevice::combine(const Combination& combination, const Tensor& out, Precision precision) {
  const View<float> source = view(combination.source);
  const float* weights = combination.weights.data();
  const int64_t terms = combination.terms;
  for_rows(out.rows(), (terms + 1) * out.cols(), [&](int64_t t) {
    for_vectors({0, out.cols()}, [&](int64_t i, int64_t n) {
      Vec sum = all(-0.0F);
      for (int64_t slot = t * terms; slot < (t + 1) * terms; ++slot) {
        sum = fma(all(weights != nullptr ? weights[slot] : 1.0F),
                  load(source.row(combination.rows[slot]) + i, n), sum);
      }
      store(rounded(sum, precision), out.row(t) + i, n);
    });
  });
}

void CpuDevice::combine_backward(const Combination& combination, const Tensor& dout,
                                 const Tensor& dsource, const Tensor& dweights) {
  for_rows(std::ssize(combination.rows), 2 * dout.cols(), [&](int64_t slot) {
    const float* d = dout.row(slot / combination.terms);
    const int64_t row = combination.rows[slot];
    dweights.data()[slot] = static_cast<float>(dot(d, combination.source.row(row), dout.cols()));
    scale_floats(combination.weights.data()[slot], d, dout.cols(), dsource.row(row),
                 Precision::kFloat32);
  });
}

void CpuDevice::add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) {
  for_rows(std::ssize(lists.targets), 2 * out.cols(), [&](int64_t list) {
    float* target = out.row(lists.targets[list]);
    for_vectors({0, out.cols()}, [&](int64_t i, int64_t n) {
      Vec sum = zero();
      for (int32_t j = lists.offsets[list]; j < lists.offsets[list + 1]; ++j) {
        sum += load(source.row(lists.sources[j]) + i, n);
      }
      store(load(target + i, n) + sum, target + i, n);
    });
  });
}
