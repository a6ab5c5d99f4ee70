#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "base/random.h"

namespace zerodrift::test {

// Seeded choices that are the same on every machine, as the standard library's are not.
class Dice {
 public:
  explicit Dice(int64_t seed) : random_(seed, Purpose::kInitialisation) {}

  double uniform() { return random_.uniform({draws_++, 0, 0, 1}); }
  bool flip() { return uniform() < 0.5; }

  // Both ends can come up.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(uniform() * static_cast<double>(high - low + 1));
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  std::vector<int32_t> indices(int64_t count, int64_t limit) {
    std::vector<int32_t> all(count);
    for (int32_t& index : all) index = static_cast<int32_t>(between(0, limit - 1));
    return all;
  }

  std::vector<int32_t> permutation(int64_t size) {
    const std::vector<int64_t> order = random_.permutation(size, draws_++);
    return {order.begin(), order.end()};
  }

  std::vector<float> normal(int64_t count, double deviation = 1) {
    std::vector<float> values(count);
    random_.normal(draws_++, 0, deviation, values);
    return values;
  }

 private:
  Random random_;
  int64_t draws_ = 0;
};

}  // namespace zerodrift::test
