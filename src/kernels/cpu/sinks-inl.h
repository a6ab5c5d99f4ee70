// Attention sinks, a head at a time.

void CpuDevice::add_sinks(const Sinks& sinks, Precision precision) {
  const int64_t heads = sinks.logits.cols();
  const int64_t width = sinks.y.cols() / heads;
  for_rows(sinks.y.rows() * heads, 2 * width, [&](int64_t head) {
    float* y = sinks.y.data() + head * width;
    const float share =
        scalar::add_sink(sinks.logits.data()[head % heads], sinks.softmax.data() + 2 * head);
    scale_floats(share, y, width, y, precision);
  });
}

void CpuDevice::sinks_backward(const Sinks& sinks, const Tensor& dy, const Tensor& terms) {
  const int64_t heads = sinks.logits.cols();
  const int64_t width = dy.cols() / heads;
  for_rows(terms.size(), 2 * width, [&](int64_t head) {
    terms.data()[head] =
        scalar::sink_gradient(sinks.logits.data()[head % heads], sinks.softmax.data() + 2 * head,
                              dot(dy.data() + head * width, sinks.y.data() + head * width, width));
  });
}
