#include "kernels/mma_probe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace zerodrift {

// A weight gradient of one element that resumes and suspends its chain is exactly one such sum.
std::vector<float> run_mma_cases(Device& device, std::span<const MmaCase> cases) {
  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> c;
  for (const MmaCase& one : cases) {
    a.insert(a.end(), one.a.rbegin(), one.a.rend());
    b.insert(b.end(), one.b.rbegin(), one.b.rend());
    c.push_back(one.c);
  }
  const Tensor dy = device.from_host(a, 1);
  const Tensor x = device.from_host(b, 1);
  const Tensor chains = device.from_host(c, 1);
  const Tensor totals = device.zeros(chains.rows(), 1);
  std::vector<WeightGradient> sums;
  for (int64_t i = 0; i < chains.rows(); ++i) {
    const Range rows = piece(i, kMmaDepth, dy.rows());
    sums.push_back({.dy = dy.slice(rows),
                    .x = x.slice(rows),
                    .chains = {{.rows = {0, kMmaDepth}, .resumes = true, .suspends = true}},
                    .total = totals.slice({i, i + 1}),
                    .chain = chains.slice({i, i + 1})});
  }
  device.weight_gradient(sums);
  return device.to_host(chains);
}

std::vector<MmaCase> probing_mma_cases(int64_t count) {
  // The exponent fields that the operands of a case lie around, and how far they spread.
  struct Scale {
    int a;
    int b;
    int spread;
  };
  constexpr std::array<Scale, 8> kScales = {{{127, 127, 1},
                                             {127, 127, 4},
                                             {120, 120, 16},
                                             {58, 58, 6},     // denormal sums
                                             {-2, 200, 6},    // denormal operands
                                             {78, 78, 8},     // small but normal sums
                                             {188, 188, 5},   // sums near overflow
                                             {250, 60, 6}}};  // infinities and NaNs
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto draw = [&](int field, int spread, uint32_t fraction_mask) {
    if (random() % 8 == 0) return random() % 2 == 0 ? 0.0F : -0.0F;
    field = std::clamp(field + static_cast<int>(random() % spread), 0, 255);
    if (field == 255 && random() % 8 != 0) fraction_mask = 0;
    return std::bit_cast<float>((static_cast<uint32_t>(random()) & (0x80000000U | fraction_mask)) |
                                static_cast<uint32_t>(field) << 23);
  };
  std::vector<MmaCase> cases(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto [a, b, spread] = kScales[i % kScales.size()];
    for (float& value : cases[i].a) value = draw(a, spread, 0x7F0000U);
    for (float& value : cases[i].b) value = draw(b, spread, 0x7F0000U);
    cases[i].c = draw(std::min(a + b - 127, 244), 2 * spread, 0x7FFFFFU);
  }
  return cases;
}

int64_t count_mismatches(Arithmetic arithmetic, std::span<const MmaCase> cases,
                         std::span<const float> results) {
  int64_t mismatches = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    const float expected = mma(arithmetic, cases[i].a, cases[i].b, cases[i].c);
    const bool same = std::bit_cast<uint32_t>(expected) == std::bit_cast<uint32_t>(results[i]) ||
                      (std::isnan(expected) && std::isnan(results[i]));
    mismatches += same ? 0 : 1;
  }
  return mismatches;
}

}  // namespace zerodrift
