// How a quantised weight is written: a code of 4 or 8 bits picks a level, and the weight is that
// level times the scale of its group, in FP32.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

namespace zerodrift {

enum class Codebook : uint8_t {
  kNone,
  kE4m3,  // FP8
  kE2m1,  // MXFP4, whose scales are powers of two
  kNf4,   // QLoRA's NormalFloat
};

struct Coding {
  // Kernels widen this many neighbouring weights of a row with one scale.
  static constexpr int64_t kLeastPackedGroup = 8;
  static constexpr int64_t kLargestGroup = 256;

  Codebook codebook = Codebook::kNone;
  // The neighbouring weights of a row that share a scale. A power of two that divides the row.
  int32_t group = 1;

  constexpr explicit operator bool() const { return codebook != Codebook::kNone; }
  constexpr bool operator==(const Coding&) const = default;
  constexpr int bits() const { return codebook == Codebook::kE4m3 ? 8 : 4; }
  // Codes in 32 bits, of which the first has the lowest.
  constexpr int per_word() const { return 32 / bits(); }
  constexpr bool can_be_packed() const { return *this && group >= kLeastPackedGroup; }
};

inline constexpr std::array<float, 16> kNf4Levels = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

// A sign, then an exponent, then a mantissa, with subnormals and without infinities.
constexpr float small_float(int code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int fraction = code & ((1 << mantissa_bits) - 1);
  const int units = exponent > 0 ? (fraction + (1 << mantissa_bits)) << (exponent - 1) : fraction;
  const float size =
      static_cast<float>(units) / static_cast<float>(1 << (bias - 1 + mantissa_bits));
  return (code >> (exponent_bits + mantissa_bits)) != 0 ? -size : size;
}

// Every codebook's levels, by code. Loading refuses E4M3's NaN, so kernels never meet it.
struct Levels {
  constexpr Levels() {
    for (int code = 0; code < 256; ++code) {
      e4m3[code] =
          code % 128 == 127 ? std::numeric_limits<float>::quiet_NaN() : small_float(code, 4, 3);
    }
    for (int code = 0; code < 16; ++code) {
      e2m1[code] = small_float(code, 2, 1);
      nf4[code] = kNf4Levels[code];
    }
  }

  constexpr const float* of(Codebook codebook) const {
    if (codebook == Codebook::kE4m3) return e4m3;
    return codebook == Codebook::kE2m1 ? e2m1 : nf4;
  }

  float e4m3[256] = {};
  float e2m1[16] = {};
  float nf4[16] = {};
};

inline constexpr Levels kLevels;

}  // namespace zerodrift
