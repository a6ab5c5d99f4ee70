#include <vector>

#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

scalar::AdamState update(const AdamStep& step, const AdamTensors& tensors, int64_t i) {
  const scalar::AdamState old{tensors.weight.data()[i], tensors.first_moment.data()[i],
                              tensors.second_moment.data()[i]};
  return scalar::adamw(step, tensors.decay, old, tensors.gradient.data()[i]);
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
      return scalar::squared_change(tensor.weight.data()[i], update(step, tensor, i));
    });
  }
  return sums;
}

void ReferenceDevice::adamw(const AdamStep& step, std::span<const AdamTensors> tensors) {
  for (const AdamTensors& tensor : tensors) {
    for (int64_t i = 0; i < tensor.weight.size(); ++i) {
      const scalar::AdamState next = update(step, tensor, i);
      tensor.weight.data()[i] = next.weight;
      tensor.first_moment.data()[i] = next.first_moment;
      tensor.second_moment.data()[i] = next.second_moment;
    }
    clear(tensor.gradient);
  }
}

}  // namespace zerodrift
