// Tests that compare the instruction sets would pass with none found, so this holds the search.

#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <fstream>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace zerodrift {
namespace {

TEST(Targets, AreThoseThatTheMachineHasBestFirst) {
  std::vector<std::string> expected;
#ifdef __aarch64__
  expected.push_back("cpu:neon");
#else
  std::ifstream info("/proc/cpuinfo");
  const std::set<std::string> words{std::istream_iterator<std::string>(info), {}};
  if (words.contains("avx512_bf16") && words.contains("avx512vbmi") &&
      words.contains("AuthenticAMD")) {
    expected.push_back("cpu:avx512bf16");
  }
  if (words.contains("avx512bw") && words.contains("avx512vl")) expected.push_back("cpu:avx512");
  if (words.contains("avx2") && words.contains("fma")) expected.push_back("cpu:avx2");
#endif
  EXPECT_EQ(cpu_devices(), expected);
}

// Dot products give the bits of FMAs, but unlike them they raise no flag when they round.
TEST(Targets, TakeDotProductsOfModerateOperandsOnly) {
  if (std::ranges::count(cpu_devices(), "cpu:avx512bf16") == 0)
    GTEST_SKIP() << "this CPU has no dot product";
  const auto uses_fmas = [](const std::string& kind, int64_t rows, Coding coding, float last) {
    constexpr int64_t kSize = 64;
    const std::shared_ptr<Device> device = make_device(kind, 1);
    const Packed weight = device->empty_packed(kSize, kSize, WeightFormat::kBfloat16, coding);
    if (coding) {
      const QuantizedValues equal{coding,
                                  std::vector<uint8_t>(kSize * kSize * coding.bits() / 8, 0x22),
                                  std::vector(kSize, 1.0F)};
      device->pack_rows(equal, weight, {0, kSize});
    } else {
      device->pack_rows(std::vector(kSize * kSize, 1.0F), weight, {0, kSize});
    }
    std::vector<float> x(rows * kSize, 1);
    x.back() = last;
    const Product product{device->from_host(x, kSize), &weight, device->empty(rows, kSize)};
    std::feclearexcept(FE_INEXACT);
    device->linear({&product, 1}, Precision::kFloat32);
    return std::fetestexcept(FE_INEXACT) != 0;
  };
  for (const Coding coding : {Coding{}, Coding{Codebook::kNf4, 64}, Coding{Codebook::kE2m1, 64},
                              Coding{Codebook::kE4m3, 64}}) {
    for (const int64_t rows : {1, 8, 100}) {
      SCOPED_TRACE(fmt::format("codebook {}, {} rows", static_cast<int>(coding.codebook), rows));
      EXPECT_FALSE(uses_fmas("cpu:avx512bf16", rows, coding, 0x1.FEp55F));
      EXPECT_TRUE(uses_fmas("cpu:avx512bf16", rows, coding, 0x1p56F));
      EXPECT_FALSE(uses_fmas("cpu:avx512bf16", rows, coding, 0x1p-56F));
      EXPECT_TRUE(uses_fmas("cpu:avx512bf16", rows, coding, 0x1p-57F));
      EXPECT_TRUE(uses_fmas("cpu:avx512", rows, coding, 0x1p-56F));
    }
  }
}

TEST(Targets, CudaIsAGpuOrOneLineThatSaysWhyNot) {
  try {
    EXPECT_EQ(make_device("cuda", 1)->name(), "cuda");
  } catch (const InputError& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.starts_with("device is 'cuda', but ")) << message;
    EXPECT_EQ(message.find('\n'), std::string::npos);
  }
}

}  // namespace
}  // namespace zerodrift
