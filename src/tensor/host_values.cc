#include "tensor/host_values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/integers.h"
#include "base/scalar_math.h"

namespace zerodrift {
namespace {

// Loops over a local array of fixed length are the ones that a compiler vectorises at -O2.
constexpr int64_t kBatch = kNf4Block;

// Calls body(first, batch, count) on each batch of `values`. A short one is padded with zeros.
template <class T, class Body>
void for_batches(std::span<const T> values, const Body& body) {
  std::array<T, kBatch> batch;
  int64_t first = 0;
  for (; first + kBatch <= std::ssize(values); first += kBatch) {
    std::memcpy(batch.data(), &values[first], sizeof batch);
    body(first, batch, kBatch);
  }
  if (first == std::ssize(values)) return;
  batch.fill(0);
  std::ranges::copy(values.subspan(first), batch.begin());
  body(first, batch, std::ssize(values) - first);
}

// Magnitudes are in the order of these integers, with infinity and NaN above the rest.
int32_t largest_magnitude(const std::array<float, kBatch>& batch) {
  int32_t largest = 0;
  for (const float value : batch) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  }
  return largest;
}

}  // namespace

[[gnu::flatten]] void widen_bfloat16(std::span<const uint16_t> from, std::span<float> to) {
  for_batches(from, [&](int64_t first, const auto& batch, int64_t count) {
    std::array<float, kBatch> wide;
    for (int64_t i = 0; i < kBatch; ++i) wide[i] = math::from_bfloat16(batch[i]);
    std::memcpy(&to[first], wide.data(), count * sizeof(float));
  });
}

bool all_finite(std::span<const float> values) {
  std::array<float, kBatch> zeros{};  // until an infinity or a NaN reaches one
  for_batches(values, [&](int64_t, const auto& batch, int64_t) {
    for (int64_t i = 0; i < kBatch; ++i) zeros[i] += 0.0F * batch[i];
  });
  return largest_magnitude(zeros) == 0;
}

void QuantizedValues::dequantize(int64_t first, std::span<float> out) const {
  const float* levels = kLevels.of(coding.codebook);
  const int64_t end = first + std::ssize(out);
  float* to = out.data();
  for (int64_t i = first, group = first / coding.group; i < end; ++group) {
    const int64_t stop = std::min(end, (group + 1) * coding.group);
    const float scale = scales[group];
    if (coding.bits() == 8) {
      for (; i < stop; ++i) *to++ = levels[codes[i]] * scale;
      continue;
    }
    std::array<float, 16> weights;
    for (size_t code = 0; code < weights.size(); ++code) weights[code] = levels[code] * scale;
    if (i % 2 != 0) *to++ = weights[codes[i++ / 2] >> 4];
    for (const uint8_t* pair = codes.data() + i / 2; i + 2 <= stop; i += 2, ++pair) {
      *to++ = weights[*pair & 15];
      *to++ = weights[*pair >> 4];
    }
    if (i < stop) *to++ = weights[codes[i++ / 2] & 15];
  }
}

QuantizedValues quantize_nf4(std::span<const float> values, int32_t group) {
  constexpr float kLeastScale = 1e-38F;
  QuantizedValues quantized{{Codebook::kNf4, group}};
  quantized.codes.resize(ceil_div(std::ssize(values), 2));
  for_batches(values, [&](int64_t first, const auto& block, int64_t count) {
    const auto scale = std::bit_cast<float>(largest_magnitude(block));
    quantized.scales.insert(quantized.scales.end(), ceil_div(count, group), scale);
    const float inverse = 1.0F / std::max(scale, kLeastScale);
    std::array<int32_t, kBatch> codes;
    for (int64_t i = 0; i < kBatch; ++i) {
      int32_t code = 0;
#pragma GCC unroll 15
      for (size_t level = 1; level < kNf4Levels.size(); ++level) {
        code += block[i] * inverse > (kNf4Levels[level - 1] + kNf4Levels[level]) / 2 ? 1 : 0;
      }
      codes[i] = code;
    }
    std::array<uint8_t, kBatch / 2> pairs;
    for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    std::copy_n(pairs.begin(), ceil_div(count, 2), &quantized.codes[first / 2]);
  });
  return quantized;
}

}  // namespace zerodrift
