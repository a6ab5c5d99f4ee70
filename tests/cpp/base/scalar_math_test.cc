#include "base/scalar_math.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/device.h"
#include "support/dice.h"

namespace zerodrift::test {
namespace {

using Exact = long double;

// The error, in units of the last place of a T as large as `exact`.
template <class T>
double ulps(T value, Exact exact) {
  const Exact unit = std::ldexp(Exact{std::numeric_limits<T>::epsilon()}, std::ilogb(exact));
  return static_cast<double>(std::abs(value - exact) / unit);
}

template <class T, class Error>
double worst(double low, double high, const Error& error) {
  Dice dice(1);
  double most = std::max(error(static_cast<T>(low)), error(static_cast<T>(high)));
  for (int i = 0; i < 30'000; ++i) {
    const double one = error(static_cast<T>(low + (high - low) * dice.uniform()));
    if (!(one <= most)) most = one;
    if (std::isnan(one)) break;
  }
  return most;
}

TEST(ScalarMath, FloatExpIsWithinOneUlp) {
  const auto error = [](float x) { return ulps(math::exp(x), std::exp(Exact{x})); };
  EXPECT_LT(worst<float>(math::kExpMin, math::kExpMax, error), 1);
  EXPECT_LT(worst<float>(-1, 1, error), 1);
}

// One from exp, and half of one, which can count double, from each of the sum and the quotient.
TEST(ScalarMath, SigmoidIsWithinThreeUlps) {
  const auto error = [](float x) { return ulps(math::sigmoid(x), 1 / (1 + std::exp(-Exact{x}))); };
  EXPECT_LT(worst<float>(-80, 80, error), 3);
  EXPECT_LT(worst<float>(-3, 3, error), 3);
}

TEST(ScalarMath, TanhIsWithinThreeUlps) {
  const auto error = [](float x) { return ulps(math::tanh(x), std::tanh(Exact{x})); };
  for (const double end : {1e-3, 1.0, 100.0}) EXPECT_LT(worst<float>(-end, end, error), 3) << end;
}

TEST(ScalarMath, SoftplusIsWithinTwoUlps) {
  const auto error = [](float x) {
    return ulps(math::softplus(x), std::log1p(std::exp(Exact{x})));
  };
  for (const double end : {3.0, 25.0, 80.0}) EXPECT_LT(worst<float>(-end, end, error), 2) << end;
}

TEST(ScalarMath, DoubleExpIsWithinOneUlp) {
  const auto error = [](double x) { return ulps(math::exp(x), std::exp(Exact{x})); };
  EXPECT_LT(worst<double>(-708, 709, error), 1);
  EXPECT_LT(worst<double>(-1, 1, error), 1);
}

TEST(ScalarMath, LogIsWithinThreeUlpsFromDenormalsUp) {
  const auto error = [](double x) { return ulps(math::log(x), std::log(Exact{x})); };
  EXPECT_LT(worst<double>(0.4, 2.5, error), 3);
  EXPECT_LT(worst<double>(-744, 709, [&](double power) { return error(std::exp(power)); }), 3);
}

// Near their zeros only the absolute error means anything.
TEST(ScalarMath, SineAndCosineAreWithinAnUlpOfOneAtAnyPosition) {
  const auto error = [](double x) {
    const auto [sin, cos] = math::sincos(x);
    return static_cast<double>(
        std::max(std::abs(sin - std::sin(Exact{x})), std::abs(cos - std::cos(Exact{x}))) / 0x1p-52);
  };
  EXPECT_LT(worst<double>(-7, 7, error), 1);
  EXPECT_LT(worst<double>(0, 0x1p24, error), 1);
}

TEST(ScalarMath, PowersAreFarCloserThanTheFloatsThatTheyBecome) {
  const auto rope = [](double y) {
    return ulps(math::pow(1e6, y), std::pow(Exact{1e6}, Exact{y}));
  };
  const auto adam = [](int64_t step) {
    return ulps(math::integer_pow(0.999, step), std::pow(Exact{0.999}, static_cast<Exact>(step)));
  };
  EXPECT_LT(worst<double>(0, 1, rope), 32);
  EXPECT_LT(worst<int64_t>(1, 10'000, adam), 10'000);
}

TEST(ScalarMath, SpecialValuesAreExact) {
  EXPECT_EQ(math::exp(0.0F), 1);
  EXPECT_EQ(math::exp(0.0), 1);
  EXPECT_EQ(math::log(1.0), 0);
  EXPECT_EQ(math::exp(-INFINITY), 0);
  EXPECT_EQ(math::exp(INFINITY), INFINITY);
  EXPECT_EQ(math::exp(710.0), INFINITY);
  EXPECT_EQ(math::log(0.0), -INFINITY);
  EXPECT_EQ(math::sigmoid(-200.0F), 0);
  EXPECT_EQ(math::sigmoid(200.0F), 1);
  EXPECT_TRUE(std::isnan(math::exp(NAN)));
  EXPECT_TRUE(std::isnan(math::exp(double{NAN})));
  EXPECT_TRUE(std::isnan(math::log(-1.0)));
}

TEST(ScalarMath, EveryBfloat16RoundsToNearestWithTiesToEven) {
  for (uint32_t bits = 0; bits < 0x7F80; ++bits) {
    const auto rounded = [&](uint32_t rest) {
      return math::to_bfloat16(-std::bit_cast<float>(bits << 16 | rest)) ^ 0x8000U;
    };
    ASSERT_EQ(rounded(0x7FFF), bits);
    ASSERT_EQ(rounded(0x8000), bits + bits % 2);
    ASSERT_EQ(rounded(0x8001), bits + 1);
  }
  EXPECT_TRUE(std::isnan(math::round_bfloat16(std::bit_cast<float>(0x7F800001U))));
}

TEST(ScalarMath, EveryFloat16WidensExactly) {
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits / 1024;
    const double value =
        std::ldexp(bits % 1024 + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
    ASSERT_EQ(math::from_float16(bits), value);
    ASSERT_EQ(math::from_float16(bits | 0x8000U), -value);
  }
  EXPECT_EQ(math::from_float16(0x7C00), INFINITY);
  EXPECT_TRUE(std::isnan(math::from_float16(0x7E00)));
}

// With these scores, the gradient of every logit x but the first is exp(x) itself.
TEST(VectorExp, GivesTheScalarBitsAcrossAllFiniteFloats) {
  std::vector<float> x = {0};
  for (const float edge : {math::kExpMin, math::kExpMax}) {
    x.insert(x.end(), {std::nextafter(edge, -INFINITY), edge, std::nextafter(edge, INFINITY)});
  }
  for (uint32_t bits = 0; bits < 0x7F800000U; bits += 10'007) {
    x.insert(x.end(), {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)});
  }
  const TokenScore score{.inverse_sum = 1};
  const ScoreGradient gradient{.full_logprob = -1};
  for (const std::string& kind : cpu_devices()) {
    const auto device = make_device(kind, 1);
    const Tensor row = device->from_host(x, std::ssize(x));
    device->score_backward(row, {row.cols()}, {&score, 1}, {&gradient, 1});
    const std::vector<float> y = device->to_host(row);
    for (size_t i = 1; i < x.size(); ++i) {
      if (y[i] != math::exp(x[i])) FAIL() << kind << " gives " << y[i] << " for exp " << x[i];
    }
  }
}

}  // namespace
}  // namespace zerodrift::test
