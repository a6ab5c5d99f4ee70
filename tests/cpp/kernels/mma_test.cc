// The emulators of tensor cores, against results measured on GPUs and cases worked out by hand.
#include "kernels/mma.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>

#include "base/scalar_math.h"
#include "kernels/mma_probe.h"
#include "support/errors.h"
#include "support/folder.h"

namespace zerodrift::test {
namespace {

std::vector<std::string> emulators() {
  std::vector<std::string> kinds = cpu_devices();
  kinds.emplace_back("reference");
  return kinds;
}

// The words on each line of the folder's one file whose name begins with `prefix`.
std::vector<std::vector<float>> read_words(const Path& folder, const std::string& prefix,
                                           int base) {
  std::vector<std::vector<float>> lines;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      std::vector<float> values;
      for (std::string word; words >> word;) {
        values.push_back(
            std::bit_cast<float>(static_cast<uint32_t>(std::stoul(word, nullptr, base))));
      }
      if (!values.empty()) lines.push_back(values);
    }
  }
  return lines;
}

struct Tally {
  int64_t cases = 0;
  std::vector<std::string> wrong;
};

// A folder for each GPU holds a_*, b_*, c_* and d_*, with a case on each line. Its profile is the
// one whose block has as many products as a line.
Tally check_vectors(const Path& root) {
  Tally tally;
  for (const Path& gpu : std::set<Path>(std::filesystem::directory_iterator(root), {})) {
    if (!std::filesystem::is_directory(gpu)) continue;
    const auto a = read_words(gpu, "a_", 16);
    const auto b = read_words(gpu, "b_", 16);
    const auto c = read_words(gpu, "c_", 2);
    const auto d = read_words(gpu, "d_", 2);
    if (a.empty() || b.size() != a.size() || c.size() != a.size() || d.size() != a.size()) {
      fail("{} needs files a_*, b_*, c_* and d_* with as many lines each", gpu.string());
    }
    const Arithmetic arithmetic = a[0].size() == 8 ? Arithmetic::kAmpere : Arithmetic::kHopper;
    std::vector<MmaCase> cases(a.size());
    for (size_t i = 0; i < cases.size(); ++i) {
      if (std::ssize(a[i]) != profile_of(arithmetic).block || b[i].size() != a[i].size()) {
        fail("{}: case {} does not have 8 or 16 products, as many as the first", gpu.string(),
             i + 1);
      }
      std::ranges::copy(a[i], cases[i].a.begin());
      std::ranges::copy(b[i], cases[i].b.begin());
      cases[i].c = c[i][0];
    }
    for (const std::string& kind : emulators()) {
      const std::vector<float> results = run_mma_cases(*make_device(kind, 1, arithmetic), cases);
      for (size_t i = 0; i < cases.size(); ++i) {
        if (std::bit_cast<uint32_t>(results[i]) == std::bit_cast<uint32_t>(d[i][0])) continue;
        if (std::isnan(results[i]) && std::isnan(d[i][0])) continue;
        tally.wrong.push_back(
            fmt::format("{}, case {}, on {}", gpu.filename().string(), i + 1, kind));
      }
    }
    tally.cases += std::ssize(cases);
  }
  if (tally.cases == 0) fail("{} has no folder of cases", root.string());
  return tally;
}

TEST(MeasuredVectors, AllEqualBothEmulators) {
  const char* folder = std::getenv("ZERODRIFT_VECTORS");
  if (folder == nullptr) GTEST_SKIP() << "`make check-tensor-cores VECTORS=DIR` runs this";
  const Tally tally = check_vectors(folder);
  EXPECT_EQ(tally.wrong, std::vector<std::string>());
  fmt::print("{} cases on each of {}: {} wrong\n", tally.cases, fmt::join(emulators(), " and "),
             tally.wrong.size());
}

TEST(Mma, TheCheckOfVectorsFindsOneWrongBitAndRefusesAnEmptyFolder) {
  const TempFolder root;
  expect_error([&] { check_vectors(root.path()); }, {"no folder of cases"});
  std::filesystem::create_directory(root / "gpu");
  const auto write = [&](const char* name, const std::string& line) {
    std::ofstream(root / "gpu" / name) << line << "\n";
  };
  const std::string ones =
      fmt::format("{}", fmt::join(std::vector<std::string>(8, "3f800000"), " "));
  write("a_bf16.txt", ones);
  write("b_bf16.txt", ones);
  write("c_fp32.txt", fmt::format("{:032b}", std::bit_cast<uint32_t>(0.5F)));
  for (const uint32_t flipped : {0, 1}) {
    write("d_fp32.txt", fmt::format("{:032b}", std::bit_cast<uint32_t>(8.5F) ^ flipped));
    EXPECT_EQ(check_vectors(root.path()).wrong.size(), flipped * emulators().size());
  }
}

struct EdgeCase {
  const char* name;
  std::vector<uint16_t> a;
  std::vector<uint16_t> b;
  uint32_t c;
  uint32_t ampere;
  uint32_t hopper;
};

TEST(Mma, EdgeCasesHaveTheirKnownBits) {
  const std::vector<uint16_t> largest(16, 0x3FFF);
  const std::vector<EdgeCase> edges = {
      {"the last fraction bit",
       {0x3F80, 0xBF80, 0x3300},
       {0x3F80, 0x3F80, 0x3F80},
       0,
       0,
       0x33000000},
      {"a zero has no exponent", {0, 0x3080}, {0x7F00, 0x3F80}, 0, 0x30800000, 0x30800000},
      {"the least exponent", {0x1A00, 0x9780}, {0x1A80, 0x1880}, 0, 1, 0},
      {"overflow between blocks",
       {0x5F80, 0, 0, 0, 0, 0, 0, 0, 0xDF80},
       {0x5F80, 0, 0, 0, 0, 0, 0, 0, 0x5F80},
       0,
       0x7F800000,
       0},
      {"the largest sum", largest, largest, 0x3FFFFFFF, 0x4283007F, 0x4283007F},
      {"a negative zero", {0x8000}, {0x3F80}, 0x80000000, 0, 0},
      {"a denormal c alone", {}, {}, 0x80000003, 0x80000003, 0x80000003},
      {"an infinity", {0xFF80, 0x3F80}, {0x3F80, 0x3F80}, 0, 0xFF800000, 0xFF800000}};
  for (const EdgeCase& edge : edges) {
    MmaCase one{.c = std::bit_cast<float>(edge.c)};
    std::ranges::transform(edge.a, one.a.begin(), math::from_bfloat16);
    std::ranges::transform(edge.b, one.b.begin(), math::from_bfloat16);
    for (const std::string& kind : emulators()) {
      const auto bits = [&](Arithmetic arithmetic) {
        return std::bit_cast<uint32_t>(
            run_mma_cases(*make_device(kind, 1, arithmetic), {&one, 1})[0]);
      };
      EXPECT_EQ(bits(Arithmetic::kAmpere), edge.ampere) << edge.name << " on " << kind;
      EXPECT_EQ(bits(Arithmetic::kHopper), edge.hopper) << edge.name << " on " << kind;
    }
  }
}

TEST(Mma, InfinityTimesZeroAndOpposedInfinitiesAreNan) {
  for (const Arithmetic arithmetic : kMmaArithmetics) {
    EXPECT_TRUE(std::isnan(mma(arithmetic, {INFINITY}, {0}, 1)));
    EXPECT_TRUE(std::isnan(mma(arithmetic, {INFINITY}, {1}, -INFINITY)));
  }
}

TEST(Mma, TheVectorisedEmulatorEqualsTheRulesOverTheWholeRange) {
  const std::vector<MmaCase> cases = probing_mma_cases(4000);
  for (const Arithmetic arithmetic : kMmaArithmetics) {
    for (const std::string& kind : cpu_devices()) {
      const std::vector<float> results = run_mma_cases(*make_device(kind, 1, arithmetic), cases);
      EXPECT_EQ(mismatches(arithmetic, cases, results).size(), 0) << kind;
    }
  }
}

TEST(Mma, TheProbeReachesEveryKindOfResultAndTellsTheProfilesApart) {
  const std::vector<MmaCase> cases = probing_mma_cases();
  const std::vector<float> results =
      run_mma_cases(*make_device("reference", 1, Arithmetic::kHopper), cases);
  std::set<int> kinds;
  for (const float result : results) kinds.insert(std::fpclassify(result));
  EXPECT_TRUE(std::ranges::includes(kinds, std::set{FP_NORMAL, FP_SUBNORMAL, FP_INFINITE, FP_NAN}));
  EXPECT_GT(mismatches(Arithmetic::kAmpere, cases, results).size(), 50);
}

// The rules again, as a chip might break them.
struct AlteredRules {
  float block(std::span<const float> a, std::span<const float> b, float c) const {
    const auto exponent = [](float x, bool normalised) {
      const int own = x == 0 ? -126 : std::ilogb(x);
      return normalised ? own : std::max(own, -126);
    };
    double sum = c;
    for (size_t k = 0; k < a.size(); ++k) sum += double{a[k]} * b[k];
    if (!std::isfinite(sum)) return static_cast<float>(sum);
    int largest = profile.least_exponent;
    if (c != 0) largest = std::max(largest, exponent(c, normalises_c));
    for (size_t k = 0; k < a.size(); ++k) {
      if ((a[k] == 0 || b[k] == 0) && !counts_zeros) continue;
      largest = std::max(largest, exponent(a[k], normalises_ab) + exponent(b[k], normalises_ab));
    }
    const int shift = profile.fraction_bits - largest;
    sum = std::trunc(std::ldexp(double{c}, shift));
    for (size_t k = 0; k < a.size(); ++k) sum += std::trunc(std::ldexp(double{a[k]} * b[k], shift));
    sum = std::ldexp(sum, -shift);
    auto result = static_cast<float>(sum);
    if (std::abs(result) > std::abs(sum) && (saturates || std::abs(sum) < 0x1p128)) {
      result = std::nextafter(result, 0.0F);
    }
    return keeps_minus_zero && sum != 0 ? result : result + 0.0F;
  }

  float operator()(const MmaCase& one) const {
    const size_t size = profile.block;
    float c = one.c;
    for (size_t k = 0; k < kMmaDepth; k += size) c = block({&one.a[k], size}, {&one.b[k], size}, c);
    return c;
  }

  MmaProfile profile;
  bool normalises_c = false;
  bool normalises_ab = false;
  bool counts_zeros = false;
  bool saturates = false;
  bool keeps_minus_zero = false;
};

TEST(Mma, TheProbeFindsAChangeInAnyOneRule) {
  const std::vector<MmaCase> cases = probing_mma_cases();
  for (const Arithmetic arithmetic : kMmaArithmetics) {
    const auto found = [&](const AlteredRules& rules) {
      std::vector<float> results;
      for (const MmaCase& one : cases) results.push_back(rules(one));
      return !mismatches(arithmetic, cases, results).empty();
    };
    const MmaProfile own = profile_of(arithmetic);
    EXPECT_FALSE(found({own}));
    for (const int by : {-1, 1}) {
      EXPECT_TRUE(found({{"", own.block, own.fraction_bits + by, own.least_exponent}}));
      EXPECT_TRUE(found({{"", own.block, own.fraction_bits, own.least_exponent + by}}));
    }
    EXPECT_TRUE(found({{"", own.block / 2, own.fraction_bits, own.least_exponent}}));
    EXPECT_TRUE(found({.profile = own, .normalises_c = true}));
    EXPECT_TRUE(found({.profile = own, .normalises_ab = true}));
    EXPECT_TRUE(found({.profile = own, .counts_zeros = true}));
    EXPECT_TRUE(found({.profile = own, .saturates = true}));
    EXPECT_TRUE(found({.profile = own, .keeps_minus_zero = true}));
  }
}

}  // namespace
}  // namespace zerodrift::test
