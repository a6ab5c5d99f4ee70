#pragma once

#include <cmath>

#include "kernels/host_device.h"
#include "kernels/scalar.h"

namespace zerodrift {

// Plain single-threaded loops: the arithmetic contract in a form that runs.
class ReferenceDevice : public HostDevice {
 public:
#include "kernels/kernel_list.inc"

 private:
  // start + the sum over `range` of a(i) * b(i), in chains of `length` counted from index 0.
  template <class A, class B>
  static float chains(float start, Range range, int64_t length, const A& a, const B& b) {
    for (int64_t index = range.begin / length; index * length < range.end; ++index) {
      const Range part = piece(index, length, range.end).within(range);
      float chain = 0;
      for (int64_t i = part.begin; i < part.end; ++i) chain = std::fma(a(i), b(i), chain);
      start += chain;
    }
    return start;
  }

  // Adding to -0 changes nothing, not even the sign of a zero.
  static constexpr float kNothing = -0.0F;
};

}  // namespace zerodrift
