#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace zerodrift {

// What the numbers are for. Purposes never share a stream.
enum class Purpose : uint8_t { kSampling, kDataOrder, kInitialisation, kAdapters, kEpisodes };

// Counter-based random numbers (Philox 4x64-10): a value depends on the seed, the purpose and its
// own coordinates, never on what was drawn before it.
class Random {
 public:
  using Counter = std::array<int64_t, 4>;

  Random(int64_t seed, Purpose purpose) : seed_(seed), purpose_(purpose) {}

  // In [0, 1), with 53 random bits.
  double uniform(const Counter& counter) const;

  std::vector<int64_t> permutation(int64_t size, int64_t stream) const;

  // Fills `out` with elements `first`, `first + 1`, ... of a normal stream.
  void normal(int64_t stream, int64_t first, double deviation, std::span<float> out) const;

 private:
  std::array<uint64_t, 4> bits(const Counter& counter) const;

  int64_t seed_;
  Purpose purpose_;
};

}  // namespace zerodrift
