#include "learn/metrics.h"

#include <cmath>
#include <limits>

#include "base/check.h"

namespace zerodrift {
namespace {

double identity(Fold fold) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (fold == Fold::kMin) return kInfinity;
  return fold == Fold::kMax ? -kInfinity : 0;
}

}  // namespace

Statistic::Statistic(Fold fold) : fold_(fold), value_(identity(fold)) {}

void Statistic::take(double value, int64_t count) {
  count_ += count;
  if (fold_ == Fold::kMean || fold_ == Fold::kSum) {
    value_ += value;
  } else if (fold_ == Fold::kLast || std::isnan(value) ||
             (fold_ == Fold::kMin ? value < value_ : value > value_)) {
    value_ = value;
  }
}

void Statistic::add(double value) { take(value, 1); }

void Statistic::merge(const Statistic& later) {
  if (later.count_ > 0) take(later.value_, later.count_);
}

double Statistic::value() const {
  if (count_ == 0 && fold_ != Fold::kSum) return std::numeric_limits<double>::quiet_NaN();
  return fold_ == Fold::kMean ? value_ / static_cast<double>(count_) : value_;
}

Statistic& Metrics::declare(const std::string& name, Fold fold) {
  Statistic& statistic = statistics_.try_emplace(name, fold).first->second;
  ZD_CHECK(statistic.fold() == fold);
  return statistic;
}

void Metrics::merge(const Metrics& later) {
  for (const auto& [name, statistic] : later.statistics_) {
    declare(name, statistic.fold()).merge(statistic);
  }
}

std::map<std::string, double> Metrics::values() const {
  std::map<std::string, double> all;
  for (const auto& [name, statistic] : statistics_) all[name] = statistic.value();
  return all;
}

}  // namespace zerodrift
