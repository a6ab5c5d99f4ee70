#pragma once

#include <cstdint>

namespace zerodrift {

inline constexpr int64_t kMiB = int64_t{1} << 20;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// The half-open range [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr Range within(Range other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  constexpr bool operator==(const Range&) const = default;
};

// Piece `index` of [0, total) cut into pieces of `step`.
constexpr Range piece(int64_t index, int64_t step, int64_t total) {
  return Range{index * step, (index + 1) * step}.within({0, total});
}

}  // namespace zerodrift
