// The causal depthwise convolution. A task has a block of one scan's channels.

constexpr int64_t kChannelBlock = 256;

int64_t channel_blocks(const Convolution& convolution) {
  return ceil_div(convolution.x.cols(), kChannelBlock);
}

void CpuDevice::convolve(const Convolution& convolution, const Tensor& y, Precision precision) {
  const int64_t blocks = channel_blocks(convolution);
  const int64_t history = convolution.history();
  const View<float> weight = view(convolution.weight);
  for_tasks(std::ssize(convolution.scans) * blocks, history * y.size(),
            [&](int64_t task, Scratch&) {
              const Scan& scan = convolution.scans[task / blocks];
              const Range channels = piece(task % blocks, kChannelBlock, y.cols());
              std::array<const float*, Convolution::kMostTaps> window{};
              for (int64_t t = 0; t < scan.rows.size(); ++t) {
                for (int64_t j = 0; j <= history; ++j) window[j] = convolution.input(scan, t + j);
                float* out = y.row(scan.rows.begin + t);
                for_vectors(channels, [&](int64_t c, int64_t n) {
                  Vec sum = zero();
                  for (int64_t j = 0; j <= history; ++j)
                    sum = fma(load(weight.row(j) + c, n), load(window[j] + c, n), sum);
                  store(rounded(sum, precision), out + c, n);
                });
              }
              // In this order, a state may be shifted within itself.
              for (int64_t m = 0; scan.after && m < history; ++m) {
                copy_floats(convolution.input(scan, scan.rows.size() + m) + channels.begin,
                            channels.size(), scan.after.data() + m * y.cols() + channels.begin);
              }
            });
}

void CpuDevice::convolve_backward(const Convolution& convolution, const Tensor& dy,
                                  const Tensor& dx, const Tensor& weight_terms) {
  const int64_t blocks = channel_blocks(convolution);
  const int64_t history = convolution.history();
  const int64_t cols = dy.cols();
  const View<float> weight = view(convolution.weight);
  for_tasks(std::ssize(convolution.scans) * blocks, history * dy.size(),
            [&](int64_t task, Scratch&) {
              const Scan& scan = convolution.scans[task / blocks];
              const Range channels = piece(task % blocks, kChannelBlock, cols);
              const int64_t rows = scan.rows.size();
              const View<float> d = view(dy).at(scan.rows.begin, 0);
              const View<float> carried{scan.gradient.data(), cols};
              // Input m counts from the state's first row. Last first, a row of `carried` is read
              // before it is written.
              for (int64_t m = rows + history - 1; m >= 0; --m) {
                const Range outputs = Range{m - history, m + 1}.within({0, rows});
                const float* start = m >= rows ? carried.row(m - rows) : nullptr;
                float* out = m >= history ? dx.row(scan.rows.begin + m - history) : carried.row(m);
                for_vectors(channels, [&](int64_t c, int64_t n) {
                  Vec sum = start != nullptr ? load(start + c, n) : zero();
                  for (int64_t t = outputs.end - 1; t >= outputs.begin; --t) {
                    sum = fma(load(weight.row(m - t) + c, n), load(d.row(t) + c, n), sum);
                  }
                  store(sum, out + c, n);
                });
                for (int64_t t = outputs.begin; weight_terms && t < outputs.end; ++t) {
                  const float* input = convolution.input(scan, m);
                  float* terms = weight_terms.row(scan.rows.begin + t) + (m - t) * cols;
                  for_vectors(channels, [&](int64_t c, int64_t n) {
                    store(load(d.row(t) + c, n) * load(input + c, n), terms + c, n);
                  });
                }
              }
            });
}
