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
  if (words.contains("avx512bw") && words.contains("avx512vl")) expected.push_back("cpu:avx512");
  if (words.contains("avx2") && words.contains("fma")) expected.push_back("cpu:avx2");
#endif
  EXPECT_EQ(cpu_devices(), expected);
}

}  // namespace
}  // namespace zerodrift
