// The decay of a recurrent state. A thread has one head of one row.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/launch.h"
#include "kernels/scalar.h"

namespace zerodrift::gpu {
namespace {

struct DecayView {
  explicit DecayView(const Decay& decay)
      : x(decay.x.data()),
        log_rate(decay.log_rate.data()),
        bias(decay.bias.data()),
        heads(decay.x.cols()),
        size(decay.x.size()) {}

  __device__ scalar::DecayTerms at(int64_t i) const {
    return scalar::decay(x[i], log_rate[i % heads], bias[i % heads]);
  }

  const float* x;
  const float* log_rate;
  const float* bias;
  int64_t heads;
  int64_t size;
};

__global__ void decay_kernel(DecayView decay, float* y) {
  if (item_id() < decay.size) y[item_id()] = decay.at(item_id()).value;
}

__global__ void decay_backward_kernel(DecayView decay, const float* dy, float* dx,
                                      float* rate_terms) {
  const int64_t i = item_id();
  if (i >= decay.size) return;
  const scalar::DecayTerms terms = decay.at(i);
  dx[i] = dy[i] * terms.by_x;
  rate_terms[i] = dy[i] * terms.by_log_rate;
}

}  // namespace

void CudaDevice::decay(const Decay& decay, const Tensor& y) {
  launch(decay_kernel, thread_each(y.size()), DecayView(decay), y.data());
}

void CudaDevice::decay_backward(const Decay& decay, const Tensor& dy, const Tensor& dx,
                                const Tensor& rate_terms) {
  launch(decay_backward_kernel, thread_each(dy.size()), DecayView(decay), dy.data(), dx.data(),
         rate_terms.data());
}

}  // namespace zerodrift::gpu
