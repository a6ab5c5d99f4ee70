// Single tensor-core sums with known answers, by which a device's arithmetic is identified.
#pragma once

#include <span>
#include <vector>

#include "kernels/device.h"
#include "kernels/mma.h"

namespace zerodrift {

// c + the sum of a[k] * b[k]
struct MmaCase {
  MmaTerms a{};
  MmaTerms b{};
  float c = 0;
};

// Each case's result from the device's own matmul kernel. Its arithmetic is not kPortable.
std::vector<float> run_mma_cases(Device& device, std::span<const MmaCase> cases);

inline constexpr int64_t kProbeCases = 1024;

// Seeded cases that reach every rule: cancellation, terms far apart, zeros, denormals, the least
// exponent, underflow, overflow, infinities and NaNs.
std::vector<MmaCase> probing_mma_cases(int64_t count = kProbeCases);

// The cases whose results are not what `arithmetic` gives. One NaN is as good as another.
std::vector<int64_t> mismatches(Arithmetic arithmetic, std::span<const MmaCase> cases,
                                std::span<const float> results);

// The profile that gets most of the probe's sums as the device does. Checks and benchmarks go on
// with it where a run would be refused.
Arithmetic nearest_arithmetic(Device& device);

}  // namespace zerodrift
