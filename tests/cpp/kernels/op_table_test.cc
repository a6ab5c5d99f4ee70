#include "kernels/op_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/reference/reference_device.h"

namespace zerodrift::test {
namespace {

class Kernel : public testing::TestWithParam<size_t> {};

void expect_reference_bits(const OpCase& op, Arithmetic arithmetic) {
  SCOPED_TRACE(name_of(arithmetic));
  ReferenceDevice reference(arithmetic);
  std::vector<std::vector<Result>> expected;
  for (int64_t variant = 0; variant < op.variants; ++variant) {
    expected.push_back(op.run(reference, variant));
    for (const auto& [name, values] : expected.back()) {
      ASSERT_FALSE(op.finite && std::ranges::any_of(values, [](double x) { return std::isnan(x); }))
          << "poison reached " << name << " in variant " << variant;
    }
  }
  for (const std::string& kind : cpu_devices()) {
    for (const int threads : {1, 2, 5}) {
      const auto device = make_device(kind, threads, arithmetic);
      for (int64_t variant = 0; variant < op.variants; ++variant) {
        ASSERT_EQ(first_difference(expected[variant], op.run(*device, variant)), "")
            << kind << ", " << threads << " threads, variant " << variant;
      }
    }
  }
}

TEST_P(Kernel, GivesTheReferenceBitsOnEveryTargetAndThreadCount) {
  const OpCase& op = op_cases()[GetParam()];
  for (const Arithmetic arithmetic : op.arithmetics()) expect_reference_bits(op, arithmetic);
}

INSTANTIATE_TEST_SUITE_P(Table, Kernel, testing::Range(size_t{0}, op_cases().size()),
                         [](const auto& one) { return op_cases()[one.param].name; });

TEST(OpTable, TellsZerosAndNeighboursApartButNotNans) {
  const auto differ = [](double a, double b) {
    return !first_difference(std::vector<Result>{{"x", {a}}}, std::vector<Result>{{"x", {b}}})
                .empty();
  };
  EXPECT_TRUE(differ(0.0, -0.0));
  EXPECT_TRUE(differ(1.0F, std::nextafter(1.0F, 2.0F)));
  EXPECT_TRUE(differ(kPoison, 0));
  EXPECT_FALSE(differ(kPoison, -kPoison));
}

TEST(OpTable, ReachesEveryCombinationOfChainFlags) {
  struct Spy : ReferenceDevice {
    void weight_gradient(std::span<const WeightGradient> sums) override {
      for (const WeightGradient& sum : sums) {
        for (const Chain& c : sum.chains) {
          seen.insert({c.resumes, c.follows, c.suspends, c.closes_pack});
        }
      }
    }
    std::set<std::array<bool, 4>> seen;
  } spy;
  for (const OpCase& op : op_cases()) {
    if (op.name != std::string("weight_gradient")) continue;
    for (int64_t variant = 0; variant < op.variants; ++variant) op.run(spy, variant);
  }
  // A chain cannot both suspend and close its group.
  EXPECT_EQ(spy.seen.size(), 12);
}

}  // namespace
}  // namespace zerodrift::test
