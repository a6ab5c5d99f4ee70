#include "kernels/mma_probe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace zerodrift {
namespace {

// Among many terms, what happens to the smallest is lost. So each of these has at most two
// products, and turns on one rule. `step` sweeps the smaller term across the place where it is cut
// off.
MmaCase sparse_case(int64_t rule, int step) {
  const auto power = [](int exponent) { return std::ldexp(1.0F, exponent); };
  switch (rule) {
    case 0:  // the least exponent
      return {{power(-70), -power(-75)}, {power(-75), power(-75 - step)}};
    case 1:  // a zero product has no exponent
      return {{0, power(-30 - step)}, {power(127 - step), 1}};
    case 2:  // a denormal c is not normalised
      return {{-power(-75)}, {power(-72 - step)}, power(-147)};
    case 3:  // nor is a denormal operand
      return {{power(-132), power(-20)}, {power(126), power(-step)}};
    default: {  // an underflow is +0, which shows only in the last block
      MmaCase last;
      last.a.back() = -power(-75);
      last.b.back() = power(-72 - step);
      return last;
    }
  }
}

// A weight gradient of one element that resumes and suspends its chain is exactly one such sum.
std::vector<float> run_together(Device& device, std::span<const MmaCase> cases) {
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

}  // namespace

// A few at a time, so that a probe takes less memory than any run.
std::vector<float> run_mma_cases(Device& device, std::span<const MmaCase> cases) {
  constexpr int64_t kAtOnce = 128;
  std::vector<float> results;
  for (int64_t i = 0; i * kAtOnce < std::ssize(cases); ++i) {
    const Range part = piece(i, kAtOnce, std::ssize(cases));
    const std::vector<float> own = run_together(device, cases.subspan(part.begin, part.size()));
    results.insert(results.end(), own.begin(), own.end());
  }
  return results;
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
  constexpr int kSteps = 16;
  constexpr int64_t kSparse = int64_t{5} * kSteps;
  for (int64_t i = 0; i < count; ++i) {
    if (i < kSparse) {
      cases[i] = sparse_case(i / kSteps, static_cast<int>(i % kSteps));
      continue;
    }
    const auto [a, b, spread] = kScales[i % kScales.size()];
    for (float& value : cases[i].a) value = draw(a, spread, 0x7F0000U);
    for (float& value : cases[i].b) value = draw(b, spread, 0x7F0000U);
    cases[i].c = draw(std::min(a + b - 127, 244), 2 * spread, 0x7FFFFFU);
  }
  return cases;
}

std::vector<int64_t> mismatches(Arithmetic arithmetic, std::span<const MmaCase> cases,
                                std::span<const float> results) {
  std::vector<int64_t> found;
  for (int64_t i = 0; i < std::ssize(cases); ++i) {
    const float expected = mma(arithmetic, cases[i].a, cases[i].b, cases[i].c);
    const bool same = std::bit_cast<uint32_t>(expected) == std::bit_cast<uint32_t>(results[i]) ||
                      (std::isnan(expected) && std::isnan(results[i]));
    if (!same) found.push_back(i);
  }
  return found;
}

Arithmetic nearest_arithmetic(Device& device) {
  const std::vector<MmaCase> cases = probing_mma_cases();
  const std::vector<float> results = run_mma_cases(device, cases);
  return std::ranges::min(kMmaArithmetics, {}, [&](Arithmetic known) {
    return mismatches(known, cases, results).size();
  });
}

}  // namespace zerodrift
