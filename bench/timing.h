#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace zerodrift::bench {

// Each contender's median seconds per call. They take turns, so a noisy moment hits all alike.
inline std::vector<double> median_seconds(const std::vector<std::function<void()>>& contenders,
                                          int rounds) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = -1; round < rounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      const auto start = Clock::now();
      contenders[i]();
      if (round >= 0)
        times[i].push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::sort(own.begin(), own.end());
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

}  // namespace zerodrift::bench
