// Tests that compare the instruction sets would pass with none found, so this holds the search.

#include <gtest/gtest.h>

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
