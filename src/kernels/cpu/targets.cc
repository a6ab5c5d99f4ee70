// Compiles the cpu kernels once per instruction set. Highway includes this file again for each,
// so the -inl.h files have no include guards and take their headers from here.
#include "kernels/cpu/targets.h"

#include <hwy/detect_compiler_arch.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include "base/float_mode.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/blocks.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/truncation.h"
#include "kernels/host_device.h"
#include "kernels/mma.h"
#include "kernels/scalar.h"

// Only instruction sets with a fused multiply-add and a fixed width can keep the contract.
#define ZD_TARGETS (HWY_AVX2 | HWY_AVX3 | HWY_NEON)
#define HWY_DISABLED_TARGETS (~(ZD_TARGETS | HWY_SCALAR | HWY_EMU128))
#ifndef HWY_COMPILE_ALL_ATTAINABLE
#define HWY_COMPILE_ALL_ATTAINABLE
#endif
#define HWY_IS_DEBUG_BUILD 0  // Its assertions would need its library.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/targets.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#if HWY_TARGET & ZD_TARGETS
HWY_BEFORE_NAMESPACE();
namespace zerodrift::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// clang-format off
#include "kernels/cpu/simd-inl.h"
#include "kernels/cpu/dot-inl.h"
#include "kernels/cpu/tile-inl.h"
#include "kernels/cpu/mma-inl.h"
#include "kernels/cpu/multiply-inl.h"
#include "kernels/cpu/device-inl.h"
#include "kernels/cpu/packed-inl.h"
#include "kernels/cpu/quantized-inl.h"
#include "kernels/cpu/streamed-inl.h"
#include "kernels/cpu/linear-inl.h"
#include "kernels/cpu/weight_gradient-inl.h"
#include "kernels/cpu/rows-inl.h"
#include "kernels/cpu/gates-inl.h"
#include "kernels/cpu/experts-inl.h"
#include "kernels/cpu/attention-inl.h"
#include "kernels/cpu/attention_backward-inl.h"
#include "kernels/cpu/sinks-inl.h"
#include "kernels/cpu/convolution-inl.h"
#include "kernels/cpu/delta_rule-inl.h"
#include "kernels/cpu/tokens-inl.h"
#include "kernels/cpu/optimizer-inl.h"
// clang-format on

template <bool kUsesDotProduct = false>
std::shared_ptr<Device> make(int threads, Arithmetic arithmetic) {
  return std::shared_ptr<Device>(new CpuDevice(threads, arithmetic, kUsesDotProduct));
}

}  // namespace
}  // namespace zerodrift::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace zerodrift {

// Asking the compiler's runtime rather than Highway's leaves us with no need of its library.
#if HWY_ARCH_X86
namespace {

bool has_avx2() {
  __builtin_cpu_init();  // The caller may be a static initialiser.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// AMD's processors do one at the rate of an FMA, and we have measured no others.
bool has_fast_dot_product() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_is("amd");
}

}  // namespace
#endif

std::vector<CpuTarget> cpu_targets() {
  std::vector<CpuTarget> targets;
#if HWY_TARGETS & HWY_AVX3
  if (has_fast_dot_product() && N_AVX3::dot_product_is_two_fmas())
    targets.push_back({N_AVX3::kDotProductName, N_AVX3::make<true>});
  if (has_avx512()) targets.push_back({N_AVX3::kName, N_AVX3::make});
#endif
#if HWY_TARGETS & HWY_AVX2
  if (has_avx2()) targets.push_back({N_AVX2::kName, N_AVX2::make});
#endif
#if HWY_TARGETS & HWY_NEON
  targets.push_back({N_NEON::kName, N_NEON::make});  // Every 64-bit ARM has it.
#endif
  return targets;
}

}  // namespace zerodrift
#endif
