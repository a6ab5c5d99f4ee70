#include "kernels/mma.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

// A denormal has the exponent of the least normal number.
int stored_exponent(float x) {
  return std::max(static_cast<int>(std::bit_cast<uint32_t>(x) >> 23 & 0xFFU), 1) - 127;
}

double two_to_the(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

float cut_toward_zero(double x) {
  if (std::abs(x) >= 0x1p128) return x > 0 ? math::kInfinity : -math::kInfinity;
  auto bits = std::bit_cast<uint32_t>(static_cast<float>(x));
  if (std::abs(std::bit_cast<float>(bits)) > std::abs(x)) --bits;
  return std::bit_cast<float>(bits) + 0.0F;
}

// FP64 holds every product exactly, and no sum of finite ones overflows it.
float add_block(const MmaProfile& profile, const float* a, const float* b, float c) {
  double plain_sum = c;
  int largest = c != 0 ? stored_exponent(c) : profile.least_exponent;
  for (int k = 0; k < profile.block; ++k) {
    const double product = double{a[k]} * b[k];
    plain_sum += product;
    if (product != 0) largest = std::max(largest, stored_exponent(a[k]) + stored_exponent(b[k]));
  }
  if (!std::isfinite(plain_sum)) return static_cast<float>(plain_sum);

  const double per_unit = two_to_the(profile.fraction_bits - largest);
  auto units = static_cast<int64_t>(c * per_unit);
  for (int k = 0; k < profile.block; ++k) {
    units += static_cast<int64_t>(double{a[k]} * b[k] * per_unit);
  }
  return cut_toward_zero(static_cast<double>(units) / per_unit);
}

}  // namespace

float mma(Arithmetic arithmetic, const MmaTerms& a, const MmaTerms& b, float c) {
  const MmaProfile profile = profile_of(arithmetic);
  for (int first = 0; first < kMmaDepth; first += profile.block) {
    c = add_block(profile, &a[first], &b[first], c);
  }
  return c;
}

}  // namespace zerodrift
