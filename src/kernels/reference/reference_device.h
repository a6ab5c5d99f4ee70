#pragma once

#include <cmath>

#include "kernels/host_device.h"
#include "kernels/mma.h"
#include "kernels/scalar.h"

namespace zerodrift {

// Continues the chain c by a(i) * b(i) over `range`. Tensor cores round both to BF16, and count
// their instructions from index 0.
template <class A, class B>
float reference_chain(Arithmetic arithmetic, float c, Range range, const A& a, const B& b) {
  if (arithmetic == Arithmetic::kPortable) {
    for (int64_t i = range.begin; i < range.end; ++i) c = std::fma(a(i), b(i), c);
    return c;
  }
  for (int64_t index = range.begin / kMmaDepth; index * kMmaDepth < range.end; ++index) {
    const Range part = piece(index, kMmaDepth, range.end).within(range);
    MmaTerms left{};
    MmaTerms right{};
    for (int64_t i = part.begin; i < part.end; ++i) {
      left[i % kMmaDepth] = math::round_bfloat16(a(i));
      right[i % kMmaDepth] = math::round_bfloat16(b(i));
    }
    c = mma(arithmetic, left, right, c);
  }
  return c;
}

// Plain single-threaded loops: the arithmetic contract in a form that runs.
class ReferenceDevice : public HostDevice {
 public:
  using HostDevice::HostDevice;

#include "kernels/kernel_list.inc"

 private:
  // start + the sum over `range` of a(i) * b(i), in chains of `length` counted from index 0.
  template <class A, class B>
  static float chains(Arithmetic arithmetic, float start, Range range, int64_t length, const A& a,
                      const B& b) {
    for (int64_t index = range.begin / length; index * length < range.end; ++index) {
      start += reference_chain(arithmetic, 0, piece(index, length, range.end).within(range), a, b);
    }
    return start;
  }

  // Adding to -0 changes nothing, not even the sign of a zero.
  static constexpr float kNothing = -0.0F;
};

}  // namespace zerodrift
