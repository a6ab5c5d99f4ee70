// The part of CUDA C++ that the kernels use, for a host compiler. The build puts this file in
// front of each .cu file.
#pragma once

#include <cstdint>
#include <cstring>
#include <source_location>
#include <utility>

#include "base/scalar_math.h"
#include "cuda/executor.h"
#include "cuda/instructions.h"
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
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};

template <class T>
T __ldg(const T* at) {
  return *at;
}

template <class T>
void __stwb(T* at, const T& value) {
  *at = value;
}

// Each of the selector's four low digits picks a byte of the two words.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= ((uint64_t{high} << 32 | low) >> (8 * (selector >> (4 * i) & 7U)) & 0xFFU) << (8 * i);
  }
  return word;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }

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
const void* entry_of(void (*kernel)(Parameters...)) {
  const auto call = [](const void* entry, std::span<void* const> arguments) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      reinterpret_cast<decltype(kernel)>(const_cast<void*>(entry))(
          *static_cast<Parameters*>(arguments[kIndex])...);
    }(std::index_sequence_for<Parameters...>());
  };
  const auto* entry = reinterpret_cast<const void*>(kernel);
  test::executor::declare(entry, {call, {sizeof(Parameters)...}});
  return entry;
}

using test::executor::commit_copies;
using test::executor::copy_async;
using test::executor::mma_sync;

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  test::executor::load_matrices(kTransposed, to, row);
}

template <int kPending>
void wait_copies() {
  test::executor::wait_copies(kPending);
}

inline uint32_t pack_bfloat16(float low, float high) {
  return math::to_bfloat16(low) | uint32_t{math::to_bfloat16(high)} << 16;
}

inline int opaque(int value) { return value; }

}  // namespace zerodrift::gpu
