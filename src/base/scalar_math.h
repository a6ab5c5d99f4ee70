// The elementary functions of the arithmetic contract. They use only operations that IEEE 754
// rounds correctly, so they give the same bits on every machine, which libm does not.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "base/portable.h"

namespace zerodrift::math {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Constants of the FP32 exp, shared with its vector form.
inline constexpr float kExpMin = -87.0F;  // below it exp is 0, so no result is denormal
inline constexpr float kExpMax = 88.0F;   // above it exp is infinite
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2High = std::numbers::ln2_v<float>;
inline constexpr float kLn2Low = static_cast<float>(std::numbers::ln2 - double{kLn2High});
// Adding this leaves the nearest integer, plus the exponent bias, in the low bits of the sum.
inline constexpr float kExpShifter = 0x1.8p23F + 127.0F;
inline constexpr std::array<float, 8> kExpTaylor = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                                    1.0F / 6,    1.0F / 2,   1.0F,       1.0F};

ZD_PORTABLE float exp(float x) {
  if (x < kExpMin) return 0.0F;
  if (x > kExpMax) return kInfinity;
  const float shifted = std::fma(x, kLog2E, kExpShifter);
  const float n = shifted - kExpShifter;
  const float r = std::fma(n, -kLn2Low, std::fma(n, -kLn2High, x));
  constexpr auto kTaylor = kExpTaylor;  // a GPU cannot address the host's array
  float p = kTaylor[0];
  for (size_t i = 1; i < kTaylor.size(); ++i) p = std::fma(p, r, kTaylor[i]);
  return p * std::bit_cast<float>(std::bit_cast<uint32_t>(shifted) << 23);
}

ZD_PORTABLE float sigmoid(float x) { return 1.0F / (1.0F + exp(-x)); }

// Below this, tanh is its Taylor series: x + x^3 * a polynomial in x^2.
inline constexpr float kTanhSeriesEnd = 0.5F;
inline constexpr std::array<float, 7> kTanhTaylor = {static_cast<float>(-929569.0 / 638512875),
                                                     21844.0F / 6081075,
                                                     -1382.0F / 155925,
                                                     62.0F / 2835,
                                                     -17.0F / 315,
                                                     2.0F / 15,
                                                     -1.0F / 3};

ZD_PORTABLE float tanh(float x) {
  if (std::abs(x) < kTanhSeriesEnd) {
    constexpr auto kTaylor = kTanhTaylor;
    float p = kTaylor[0];
    for (size_t i = 1; i < kTaylor.size(); ++i) p = std::fma(p, x * x, kTaylor[i]);
    return std::fma(p * (x * x), x, x);
  }
  const float e = exp(-2.0F * std::abs(x));
  return std::copysign((1.0F - e) / (1.0F + e), x);
}

// The FP64 functions serve once-per-row and once-per-step work: log-probs, ratios, RoPE tables
// and schedules.
inline double nearest_integer(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

inline constexpr double kLn2Rest = 2.3190468138462996e-17;  // ln 2 minus its nearest double

inline double exp(double x) {
  if (x < -708.0) return 0.0;
  if (!(x <= 709.0)) return x * std::numeric_limits<double>::infinity();
  const double n = nearest_integer(x * std::numbers::log2e);
  const double r = std::fma(n, -kLn2Rest, std::fma(n, -std::numbers::ln2, x));
  double p = 1.0;
  for (int i = 14; i > 0; --i) p = std::fma(p, r / i, 1.0);
  return p * std::bit_cast<double>(static_cast<uint64_t>(static_cast<int64_t>(n) + 1023) << 52);
}

ZD_PORTABLE double log(double x) {
  if (x == 0.0) return -std::numeric_limits<double>::infinity();
  if (!(x > 0.0)) return std::numeric_limits<double>::quiet_NaN();
  if (std::isinf(x)) return x;
  const bool denormal = x < std::numeric_limits<double>::min();
  const auto bits = std::bit_cast<uint64_t>(denormal ? x * 0x1p64 : x);
  auto n = static_cast<double>(static_cast<int64_t>(bits >> 52) - (denormal ? 1087 : 1023));
  auto m = std::bit_cast<double>((bits & ((uint64_t{1} << 52) - 1)) | (uint64_t{1023} << 52));
  if (m > std::numbers::sqrt2) {
    m *= 0.5;
    n += 1.0;
  }
  // log m = 2 atanh s
  const double s = (m - 1.0) / (m + 1.0);
  double series = 0.0;
  for (int i = 23; i > 1; i -= 2) series = (series + 1.0 / i) * (s * s);
  return std::fma(n, std::numbers::ln2, std::fma(n, kLn2Rest, 2.0 * std::fma(s, series, s)));
}

// log(1 + exp(x))
ZD_PORTABLE float softplus(float x) {
  const double small = exp(-std::abs(x));
  return static_cast<float>((x > 0 ? x : 0.0) + (small < 0x1p-26 ? small : log(1.0 + small)));
}

// For a positive base.
inline double pow(double base, double exponent) { return exp(exponent * log(base)); }

inline double integer_pow(double base, int64_t exponent) {
  double result = 1.0;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) result *= base;
  }
  return result;
}

struct SinCos {
  double sin;
  double cos;
};

// For |x| below 2^40.
inline SinCos sincos(double x) {
  constexpr double kHalfPi = std::numbers::pi / 2;
  constexpr double kHalfPiRest = 6.123233995736766e-17;
  const double n = nearest_integer(x / kHalfPi);
  const double r = std::fma(n, -kHalfPiRest, std::fma(n, -kHalfPi, x));
  double s = 1.0;
  double c = 1.0;
  for (int i = 18; i > 0; i -= 2) {
    s = std::fma(s, -r * r / (i * (i + 1)), 1.0);
    c = std::fma(c, -r * r / (i * (i - 1)), 1.0);
  }
  s *= r;
  const std::array<SinCos, 4> quadrants = {{{s, c}, {c, -s}, {-s, -c}, {-c, s}}};
  return quadrants[static_cast<uint64_t>(static_cast<int64_t>(n)) % 4];
}

// Rounds to the nearest BF16 value, ties to even.
ZD_PORTABLE float round_bfloat16(float x) {
  if (std::isnan(x)) return std::numeric_limits<float>::quiet_NaN();
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::bit_cast<float>((bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U);
}

ZD_PORTABLE uint16_t to_bfloat16(float x) {
  return static_cast<uint16_t>(std::bit_cast<uint32_t>(round_bfloat16(x)) >> 16);
}

ZD_PORTABLE float from_bfloat16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

inline float from_float16(uint16_t bits) {
  const uint32_t exponent = (bits >> 10) & 0x1FU;
  const uint32_t fraction = bits & 0x3FFU;
  const uint32_t rebiased = exponent == 0x1F ? 0xFFU : exponent + 112;
  const float size = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                   : std::bit_cast<float>(rebiased << 23 | fraction << 13);
  return (bits & 0x8000U) != 0 ? -size : size;
}

}  // namespace zerodrift::math
