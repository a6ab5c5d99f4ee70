// What one BF16 tensor-core instruction does to one output, in integers and exact FP64.
// docs/arithmetic.md states the rules.
#pragma once

#include <array>

#include "kernels/contract.h"

namespace zerodrift {

struct MmaProfile {
  const char* name;
  int block;           // products that are aligned and added at once
  int fraction_bits;   // that a term keeps below the block's largest exponent
  int least_exponent;  // that a block aligns to
};

inline constexpr std::array kMmaArithmetics = {Arithmetic::kHopper, Arithmetic::kAmpere};

// For an arithmetic other than kPortable.
constexpr MmaProfile profile_of(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kAmpere ? MmaProfile{"ampere", 8, 24, -132}
                                           : MmaProfile{"hopper", 16, 25, -133};
}

constexpr const char* name_of(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kPortable ? "portable" : profile_of(arithmetic).name;
}

// BF16 values, widened.
using MmaTerms = std::array<float, kMmaDepth>;

// c + the sum of a[k] * b[k].
float mma(Arithmetic arithmetic, const MmaTerms& a, const MmaTerms& b, float c);

}  // namespace zerodrift
