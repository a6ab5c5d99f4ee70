// Independent chains in registers: nothing but the FMA units limits them. Its users are compiled
// with -ffp-contract=fast, since it is written as a multiplication and an addition.
#pragma once

#include <array>
#include <cstdint>

namespace zerodrift::bench {

inline volatile float sink = 0;

// Returns the floating-point operations that it did.
template <class Floats>
[[gnu::always_inline]] inline double fma_chains(int64_t rounds) {
  std::array<Floats, 12> sums{};
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += sink + static_cast<float>(i);
  const Floats factor = Floats{} + 0.5F + sink;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) sink = sum[0] * 0;
  return 2.0 * static_cast<double>(rounds) * sizeof sums / sizeof(float);
}

#if defined(__x86_64__)
using Floats256 = float __attribute__((vector_size(32)));
using Floats512 = float __attribute__((vector_size(64)));

[[gnu::target("fma")]] inline double fma_avx2(int64_t rounds) {
  return fma_chains<Floats256>(rounds);
}
[[gnu::target("avx512f")]] inline double fma_avx512(int64_t rounds) {
  return fma_chains<Floats512>(rounds);
}

inline double fma_loop(int64_t rounds) {
  return __builtin_cpu_supports("avx512f") ? fma_avx512(rounds) : fma_avx2(rounds);
}
#else
using Floats256 = float __attribute__((vector_size(32)));  // two of the 32 registers

inline double fma_loop(int64_t rounds) { return fma_chains<Floats256>(rounds); }
#endif

}  // namespace zerodrift::bench
