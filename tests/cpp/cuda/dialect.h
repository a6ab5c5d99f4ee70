// The part of CUDA C++ that the kernels use, for a host compiler. The build puts this file in
// front of each .cu file.
#pragma once

#include <cstdint>
#include <cstring>
#include <source_location>

#include "cuda/executor.h"
#include "kernels/cuda/runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (::zerodrift::test::executor::running.thread)
#define blockIdx (::zerodrift::test::executor::running.block)

// Aligned as on a GPU, so UBSan finds the accesses that would fault there.
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};

template <class T>
T __ldg(const T* at) {
  return *at;
}

inline void __stwb(float4* at, const float4& value) { *at = value; }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
}

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  zerodrift::test::executor::barrier({where.file_name(), static_cast<int>(where.line())});
}

inline void __syncwarp(unsigned mask) { zerodrift::test::executor::exchange(mask, 0, 0); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = zerodrift::test::executor::exchange(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace zerodrift::gpu {

template <class T>
T& shared_memory() {
  return *static_cast<T*>(test::executor::running.shared);
}

template <class... Parameters>
void start(void (*kernel)(Parameters...), const Grid& grid, Parameters... parameters) {
  test::executor::run(grid, [&] { kernel(parameters...); });
}

}  // namespace zerodrift::gpu
