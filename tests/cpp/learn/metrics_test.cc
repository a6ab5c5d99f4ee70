#include "learn/metrics.h"

#include <gtest/gtest.h>

#include <cmath>

namespace zerodrift::test {
namespace {

// Folds each list apart, and merges the results.
double fold(Fold kind, std::initializer_list<std::initializer_list<double>> lists) {
  Metrics all;
  for (const auto& list : lists) {
    Metrics part;
    Statistic& statistic = part.declare("x", kind);
    for (const double value : list) statistic.add(value);
    all.merge(part);
  }
  return all.at("x");
}

TEST(Metrics, ExtremesAreTrueWhateverTheSignAndAcrossEmptyParts) {
  EXPECT_EQ(fold(Fold::kMin, {{}, {3, 2}, {}, {5}}), 2);
  EXPECT_EQ(fold(Fold::kMax, {{}, {-3, -2}, {}, {-5}}), -2);
}

TEST(Metrics, AMeanWeighsValuesNotParts) {
  EXPECT_EQ(fold(Fold::kMean, {{1}, {}, {2, 3, 10}}), 4);
  EXPECT_EQ(fold(Fold::kMean, {{1}, {1, 1, 1}, {1, 1, 1, 1, 1, 1, 1}}), 1);
}

TEST(Metrics, SumsAddAndTheLastValueOutlivesEmptyParts) {
  EXPECT_EQ(fold(Fold::kSum, {{1, 2}, {}, {4}}), 7);
  EXPECT_EQ(fold(Fold::kLast, {{1, 2}, {4}, {}}), 4);
}

TEST(Metrics, NothingFoldsToNanOrToASumOfZero) {
  for (const Fold kind : {Fold::kMean, Fold::kMin, Fold::kMax, Fold::kLast}) {
    EXPECT_TRUE(std::isnan(fold(kind, {{}})));
  }
  EXPECT_EQ(fold(Fold::kSum, {{}}), 0);
}

TEST(Metrics, ANanIsNeverHidden) {
  for (const Fold kind : {Fold::kMean, Fold::kSum, Fold::kMin, Fold::kMax}) {
    EXPECT_TRUE(std::isnan(fold(kind, {{1, NAN, 2}, {3}})));
  }
}

}  // namespace
}  // namespace zerodrift::test
