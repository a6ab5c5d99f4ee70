// Attention sinks. A team has one head of one row.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

struct SinksView {
  explicit SinksView(const Sinks& sinks)
      : logits(sinks.logits.data()),
        y(sinks.y.data()),
        softmax(sinks.softmax.data()),
        heads(sinks.logits.cols()),
        width(sinks.y.cols() / heads),
        count(sinks.y.rows() * heads) {}

  const float* logits;
  float* y;
  float* softmax;
  int64_t heads;
  int64_t width;
  int64_t count;  // of heads in all rows
};

__global__ void add_sinks_kernel(SinksView sinks, Precision precision) {
  const int64_t head = team_item_id();
  if (head >= sinks.count) return;
  const float own =
      lane_id() == 0 ? scalar::add_sink(sinks.logits[head % sinks.heads], sinks.softmax + 2 * head)
                     : 0.0F;
  const float share = team_sum(own);
  float* y = sinks.y + head * sinks.width;
  for (int64_t c = lane_id(); c < sinks.width; c += kTeam)
    y[c] = scalar::rounded(share * y[c], precision);
}

__global__ void sinks_backward_kernel(SinksView sinks, const float* dy, float* terms) {
  const int64_t head = team_item_id();
  if (head >= sinks.count) return;
  const double sum = dot(dy + head * sinks.width, sinks.y + head * sinks.width, sinks.width);
  if (lane_id() != 0) return;
  terms[head] =
      scalar::sink_gradient(sinks.logits[head % sinks.heads], sinks.softmax + 2 * head, sum);
}

}  // namespace

void CudaDevice::add_sinks(const Sinks& sinks, Precision precision) {
  const SinksView view(sinks);
  launch(add_sinks_kernel, team_each(view.count), view, precision);
}

void CudaDevice::sinks_backward(const Sinks& sinks, const Tensor& dy, const Tensor& terms) {
  launch(sinks_backward_kernel, team_each(terms.size()), SinksView(sinks), dy.data(), terms.data());
}

}  // namespace zerodrift::gpu
