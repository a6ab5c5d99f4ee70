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

// Seeded cases that reach every rule: cancellation, terms far apart, zeros, denormals, overflow,
// infinities and NaNs.
std::vector<MmaCase> probing_mma_cases(int64_t count);

// How many of `results` are not what `arithmetic` gives. One NaN is as good as another.
int64_t count_mismatches(Arithmetic arithmetic, std::span<const MmaCase> cases,
                         std::span<const float> results);

}  // namespace zerodrift
