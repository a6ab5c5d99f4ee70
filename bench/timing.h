#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace zerodrift::bench {

// Times contenders, which take turns so that a noisy moment hits all alike.
class Race {
 public:
  Race(const std::vector<std::function<void()>>& contenders, int rounds)
      : times_(contenders.size()) {
    using Clock = std::chrono::steady_clock;
    for (const auto& contender : contenders) contender();
    for (int round = 0; round < rounds; ++round) {
      for (size_t i = 0; i < contenders.size(); ++i) {
        const auto start = Clock::now();
        contenders[i]();
        times_[i].push_back(std::chrono::duration<double>(Clock::now() - start).count());
      }
    }
  }

  double seconds(size_t contender) const { return median(times_[contender]); }

  // How many times as fast the one is as the other. It is the median of each round's own ratio,
  // which holds still while the machine's speed drifts.
  double speedup(size_t contender, size_t other) const {
    std::vector<double> ratios = times_[other];
    for (size_t round = 0; round < ratios.size(); ++round)
      ratios[round] /= times_[contender][round];
    return median(ratios);
  }

  // Of the contenders from `first` on.
  size_t fastest_from(size_t first) const {
    size_t best = first;
    for (size_t i = first + 1; i < times_.size(); ++i) best = speedup(i, best) > 1 ? i : best;
    return best;
  }

 private:
  static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
  }

  std::vector<std::vector<double>> times_;
};

}  // namespace zerodrift::bench
