// The causal depthwise convolution. A thread has one channel of a stretch of one scan's rows. The
// first stretch has the state too, and is longer than any window, so no other touches the state.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/scans.h"
#include "kernels/scalar.h"

namespace zerodrift::gpu {
namespace {

constexpr int64_t kStretch = 32;
static_assert(kStretch >= Convolution::kMostTaps);

struct ConvolutionView {
  explicit ConvolutionView(const Convolution& convolution)
      : x(convolution.x.data()),
        weight(convolution.weight.data()),
        history(convolution.history()),
        cols(convolution.x.cols()) {}

  // As Convolution::input().
  __device__ float input(const ScanView& scan, int64_t row, int64_t c) const {
    return row < history ? scan.before[row * cols + c]
                         : x[(scan.rows.begin + row - history) * cols + c];
  }
  constexpr int64_t channel_blocks() const { return ceil_div(cols, kBlockThreads); }

  const float* x;
  const float* weight;
  int64_t history;
  int64_t cols;
};

__device__ int64_t channel_of(const ConvolutionView& convolution, int64_t block) {
  return block % convolution.channel_blocks() * kBlockThreads + thread_id();
}

__global__ void convolve_kernel(JobTable<ScanView> jobs, ConvolutionView convolution, float* y,
                                Precision precision) {
  const Placed<ScanView> placed = jobs.find();
  const ScanView& scan = placed.job;
  const int64_t cols = convolution.cols;
  const int64_t c = channel_of(convolution, placed.block);
  if (c >= cols) return;
  const Range stretch =
      piece(placed.block / convolution.channel_blocks(), kStretch, scan.rows.size());
  for (int64_t t = stretch.begin; t < stretch.end; ++t) {
    float sum = 0;
    for (int64_t j = 0; j <= convolution.history; ++j) {
      sum = std::fma(convolution.weight[j * cols + c], convolution.input(scan, t + j, c), sum);
    }
    y[(scan.rows.begin + t) * cols + c] = scalar::rounded(sum, precision);
  }
  if (stretch.begin > 0 || scan.after == nullptr) return;
  for (int64_t m = 0; m < convolution.history; ++m) {
    scan.after[m * cols + c] = convolution.input(scan, scan.rows.size() + m, c);
  }
}

// Going back, the state's gradient is read for the last inputs and then written for the first, so
// one thread has both ends, and the others have the stretches between.
__global__ void convolve_backward_kernel(JobTable<ScanView> jobs, ConvolutionView convolution,
                                         const float* dy, float* dx, float* weight_terms) {
  const Placed<ScanView> placed = jobs.find();
  const ScanView& scan = placed.job;
  const int64_t cols = convolution.cols;
  const int64_t history = convolution.history;
  const int64_t c = channel_of(convolution, placed.block);
  if (c >= cols) return;
  const int64_t rows = scan.rows.size();
  const Range stretch = piece(placed.block / convolution.channel_blocks(), kStretch, rows);
  const auto go_back = [&](Range inputs) {
    for (int64_t m = inputs.end - 1; m >= inputs.begin; --m) {
      float sum = m >= rows ? scan.gradient[(m - rows) * cols + c] : 0.0F;
      for (int64_t t = least(m, rows - 1); t >= most(m - history, 0); --t) {
        const int64_t row = scan.rows.begin + t;
        const int64_t tap = (m - t) * cols + c;
        sum = std::fma(convolution.weight[tap], dy[row * cols + c], sum);
        if (weight_terms == nullptr) continue;
        weight_terms[row * (history + 1) * cols + tap] =
            dy[row * cols + c] * convolution.input(scan, m, c);
      }
      (m >= history ? dx[(scan.rows.begin + m - history) * cols + c]
                    : scan.gradient[m * cols + c]) = sum;
    }
  };
  if (stretch.begin == 0) go_back({rows, rows + history});
  go_back(stretch);
}

JobList<ScanView> stretch_jobs(const Convolution& convolution) {
  return scan_jobs(convolution.scans, [&](const Scan& scan) {
    return ConvolutionView(convolution).channel_blocks() * ceil_div(scan.rows.size(), kStretch);
  });
}

}  // namespace

void CudaDevice::convolve(const Convolution& convolution, const Tensor& y, Precision precision) {
  stretch_jobs(convolution)
      .launch(convolve_kernel, kBlockThreads, 0, ConvolutionView(convolution), y.data(), precision);
}

void CudaDevice::convolve_backward(const Convolution& convolution, const Tensor& dy,
                                   const Tensor& dx, const Tensor& weight_terms) {
  stretch_jobs(convolution)
      .launch(convolve_backward_kernel, kBlockThreads, 0, ConvolutionView(convolution), dy.data(),
              dx.data(), weight_terms.data());
}

}  // namespace zerodrift::gpu
