#include "base/random.h"

#include <Random123/philox.h>

#include <numeric>
#include <utility>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

double to_unit(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

}  // namespace

std::array<uint64_t, 4> Random::bits(const Counter& counter) const {
  r123::Philox4x64::ctr_type input;
  for (size_t i = 0; i < counter.size(); ++i) input[i] = static_cast<uint64_t>(counter[i]);
  const auto out =
      r123::Philox4x64()(input, {{static_cast<uint64_t>(seed_), static_cast<uint64_t>(purpose_)}});
  return {out[0], out[1], out[2], out[3]};
}

double Random::uniform(const Counter& counter) const { return to_unit(bits(counter)[0]); }

std::vector<int64_t> Random::permutation(int64_t size, int64_t stream) const {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = size - 1; i > 0; --i) {
    std::swap(order[i], order[bits({stream, i, 0, 0})[0] % static_cast<uint64_t>(i + 1)]);
  }
  return order;
}

void Random::normal(int64_t stream, int64_t first, double deviation, std::span<float> out) const {
  std::array<double, 4> values{};
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t element = first + i;
    if (i == 0 || element % 4 == 0) {  // Box-Muller makes four values from one counter
      const auto drawn = bits({stream, element / 4, 0, 0});
      for (size_t pair = 0; pair < 4; pair += 2) {
        const double radius = std::sqrt(-2.0 * math::log(1.0 - to_unit(drawn[pair])));
        const auto [sin, cos] = math::sincos(2.0 * std::numbers::pi * to_unit(drawn[pair + 1]));
        values[pair] = radius * cos;
        values[pair + 1] = radius * sin;
      }
    }
    out[i] = static_cast<float>(deviation * values[element % 4]);
  }
}

}  // namespace zerodrift
