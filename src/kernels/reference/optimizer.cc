#include <vector>

#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

struct Updated {
  float weight;
  float first_moment;
  float second_moment;
};

Updated update(const AdamStep& step, const AdamTensors& tensors, int64_t i) {
  const float w = tensors.weight.data()[i];
  const float g = tensors.gradient.data()[i] * step.gradient_scale;
  const float old_m = tensors.first_moment.data()[i];
  const float m = std::fma(step.first_rate, g - old_m, old_m);
  const float v =
      std::fma(step.second_rate, g * g, step.second_keep * tensors.second_moment.data()[i]);
  const float direction = m / std::fma(std::sqrt(v), step.root_scale, step.epsilon);
  // Decay and step are summed first, so the weight is rounded once.
  return {w - std::fma(step.step_size, direction, tensors.decay * w), m, v};
}

template <class Term>
void append_leaf_sums(int64_t size, std::vector<double>& sums, const Term& term) {
  for (int64_t leaf = 0; leaf * kLeafSize < size; ++leaf) {
    sums.push_back(scalar::row_sum(piece(leaf, kLeafSize, size), term));
  }
}

}  // namespace

std::vector<Digest> ReferenceDevice::leaf_digests(std::span<const Tensor> tensors) {
  std::vector<Digest> digests;
  for (const Tensor& tensor : tensors) {
    for (int64_t leaf = 0; leaf * kLeafSize < tensor.size(); ++leaf) {
      const Range range = piece(leaf, kLeafSize, tensor.size());
      digests.push_back(
          Digest::of(std::as_bytes(std::span(tensor.data() + range.begin, range.size()))));
    }
  }
  return digests;
}

std::vector<double> ReferenceDevice::leaf_squares(std::span<const Tensor> tensors) {
  std::vector<double> sums;
  for (const Tensor& tensor : tensors) {
    const float* x = tensor.data();
    append_leaf_sums(tensor.size(), sums, [&](int64_t i) { return x[i] * x[i]; });
  }
  return sums;
}

std::vector<double> ReferenceDevice::try_adamw(const AdamStep& step,
                                               std::span<const AdamTensors> tensors) {
  std::vector<double> sums;
  for (const AdamTensors& tensor : tensors) {
    append_leaf_sums(tensor.weight.size(), sums, [&](int64_t i) {
      const Updated next = update(step, tensor, i);
      const float change = next.weight - tensor.weight.data()[i];
      // An infinite second moment would hide behind a change of 0.
      return std::fma(next.second_moment, 0.0F, change * change);
    });
  }
  return sums;
}

void ReferenceDevice::adamw(const AdamStep& step, std::span<const AdamTensors> tensors) {
  for (const AdamTensors& tensor : tensors) {
    for (int64_t i = 0; i < tensor.weight.size(); ++i) {
      const Updated next = update(step, tensor, i);
      tensor.weight.data()[i] = next.weight;
      tensor.first_moment.data()[i] = next.first_moment;
      tensor.second_moment.data()[i] = next.second_moment;
    }
    clear(tensor.gradient);
  }
}

}  // namespace zerodrift
