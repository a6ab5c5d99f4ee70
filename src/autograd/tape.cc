#include "autograd/tape.h"

namespace zerodrift {

Var Pass::track(Tensor value, Precision rounded) const {
  Var var{std::move(value), rounded};
  if (tape == nullptr) return var;
  var.gradient = std::make_shared<Tensor>();
  if (rounded == Precision::kBfloat16 && tape->saved_dtype() == DType::kBfloat16) {
    var.narrow_copy = std::make_shared<Tensor>();
  }
  return var;
}

Saved Pass::save(const Var& var) const {
  if (!var.narrow_copy) return [value = var.value] { return value; };
  if (!*var.narrow_copy) *var.narrow_copy = device.cast(var.value, DType::kBfloat16);
  // The first step to ask widens it in place, for the steps that follow too.
  return [&device = device, copy = var.narrow_copy] {
    return *copy = device.cast(*copy, DType::kFloat32);
  };
}

void Pass::add_gradient(const GradientSlot& slot, Tensor gradient) const {
  if (*slot) {
    const Tensor sum = gradient.shared() ? device.empty_like(gradient) : gradient;
    device.add(*slot, 1, gradient, sum, Precision::kFloat32);
    gradient = sum;
  }
  *slot = std::move(gradient);
}

void Pass::add_column_sums(ParameterId vector, const Tensor& terms) const {
  const GradientTerm term{vector, Tensor(), terms, segments->front().runs};
  gradients->accumulate({&term, 1});
}

Tensor Pass::take(const GradientSlot& slot) {
  ZD_CHECK(slot && *slot);
  return std::exchange(*slot, Tensor());
}

}  // namespace zerodrift
