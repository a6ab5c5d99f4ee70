#include "reward/rational.h"

#include <boost/multiprecision/cpp_int.hpp>
#include <utility>

#include "reward/ascii.h"

namespace zerodrift::reward {
namespace {

using Integer = boost::multiprecision::number<boost::multiprecision::cpp_int_backend<>,
                                              boost::multiprecision::et_off>;

constexpr size_t kMaxBits = 4096;
constexpr size_t kMaxDigits = 600;
constexpr int kMaxDepth = 16;

constexpr std::pair<std::string_view, int> kScaleWords[] = {
    {"hundred", 2}, {"thousand", 3}, {"million", 6}, {"billion", 9}, {"trillion", 12}};

/// Not reduced until the end; the denominator is never 0.
struct Fraction {
  Integer numerator;
  Integer denominator = 1;
};
using MaybeFraction = std::optional<Fraction>;

size_t bits(const Integer& value) { return value == 0 ? 0 : msb(abs(value)) + 1; }
size_t bits(const Fraction& x) { return std::max(bits(x.numerator), bits(x.denominator)); }

MaybeFraction bounded(Fraction x) {
  if (x.denominator == 0 || bits(x) > kMaxBits) return std::nullopt;
  return x;
}

MaybeFraction multiply(const MaybeFraction& x, const MaybeFraction& y) {
  if (!x || !y) return std::nullopt;
  return bounded({x->numerator * y->numerator, x->denominator * y->denominator});
}

MaybeFraction invert(const MaybeFraction& x) {
  return x ? bounded({x->denominator, x->numerator}) : std::nullopt;
}

MaybeFraction raise(const MaybeFraction& base, const MaybeFraction& exponent) {
  if (!base || !exponent || exponent->numerator % exponent->denominator != 0) return std::nullopt;
  const Integer power = exponent->numerator / exponent->denominator;
  if (abs(power) * bits(*base) > 2 * kMaxBits) return std::nullopt;
  const auto count = abs(power).convert_to<unsigned>();
  const MaybeFraction result =
      bounded({pow(base->numerator, count), pow(base->denominator, count)});
  return power < 0 ? invert(result) : result;
}

MaybeFraction power_of_ten(const MaybeFraction& exponent) { return raise(Fraction{10}, exponent); }

/// Boost's own parser would read a leading 0 as octal.
MaybeFraction from_digits(std::string_view digits) {
  if (digits.empty() || digits.size() > kMaxDigits) return std::nullopt;
  Integer value = 0;
  for (const char digit : digits) value = value * 10 + (digit - '0');
  return Fraction{value};
}

class Parser {
 public:
  explicit Parser(std::string_view& text) : rest_(text) {}

  /// number = [sign] (mixed | power ["/" [sign] power])
  MaybeFraction number() {
    const Fraction leading_sign = sign();
    MaybeFraction value = attempt(&Parser::mixed);
    if (!value) {
      value = power();
      const bool unit_follows = is_letter(peek(rest_, 1)) && is_letter(peek(rest_, 2));  // "5/day"
      if (value && !unit_follows && accept("/")) {
        const Fraction divisor_sign = sign();
        value = multiply(value, invert(multiply(divisor_sign, power())));
      }
    }
    return multiply(leading_sign, value);
  }

 private:
  /// Leaves the text as it was if the rule fails.
  MaybeFraction attempt(MaybeFraction (Parser::*rule)()) {
    const std::string_view start = rest_;
    MaybeFraction value = (this->*rule)();
    if (!value) rest_ = start;
    return value;
  }

  /// Takes `token` and the spaces before it, or nothing.
  bool accept(std::string_view token) {
    std::string_view ahead = rest_;
    take_while(ahead, is_space);
    if (!take(ahead, token)) return false;
    rest_ = ahead;
    return true;
  }

  Fraction sign() {
    if (accept("-")) return {-1};
    accept("+");
    return {1};
  }

  MaybeFraction integer() {
    take_while(rest_, is_space);
    return from_digits(take_while(rest_, is_digit));
  }

  /// A whole number and a proper fraction: "1 1/2" or "1\frac{1}{2}".
  MaybeFraction mixed() {
    const MaybeFraction whole = integer();
    if (!whole) return std::nullopt;
    MaybeFraction part;
    if (accept("\\frac")) {
      part = latex_fraction();
    } else if (part = integer(); part) {
      part = accept("/") ? multiply(part, invert(integer())) : std::nullopt;
    }
    if (!part || part->numerator <= 0 || part->numerator >= part->denominator) return std::nullopt;
    return bounded({whole->numerator * part->denominator + part->numerator, part->denominator});
  }

  MaybeFraction power() {
    MaybeFraction base = atom();
    return base && accept("^") ? raise(base, exponent()) : base;
  }

  MaybeFraction exponent() {
    const Fraction exponent_sign = sign();
    return multiply(exponent_sign, is_digit(peek(rest_)) ? integer() : group());
  }

  MaybeFraction atom() {
    if (accept("\\frac")) return latex_fraction();
    take_while(rest_, is_space);
    if (is_one_of(peek(rest_), "{(")) return group();
    const MaybeFraction value = decimal();
    const MaybeFraction factor = value ? attempt(&Parser::scale) : std::nullopt;
    return factor ? multiply(value, factor) : value;
  }

  MaybeFraction group() {
    const bool brace = accept("{");
    if (depth_ == kMaxDepth || !(brace || accept("("))) return std::nullopt;
    ++depth_;
    const MaybeFraction value = number();
    --depth_;
    return accept(brace ? "}" : ")") ? value : std::nullopt;
  }

  MaybeFraction latex_fraction() {
    const MaybeFraction numerator = latex_argument();
    return numerator ? multiply(numerator, invert(latex_argument())) : std::nullopt;
  }

  /// Without braces an argument is one character, as in \frac12.
  MaybeFraction latex_argument() {
    take_while(rest_, is_space);
    if (!is_digit(peek(rest_))) return group();
    const std::string_view digit = rest_.substr(0, 1);
    rest_.remove_prefix(1);
    return from_digits(digit);
  }

  MaybeFraction decimal() {
    std::string digits(take_while(rest_, is_digit));
    const bool may_be_grouped = !digits.empty() && digits.size() <= 3 && digits.front() != '0';
    while (may_be_grouped && peek(rest_) == ',') {
      std::string_view ahead = rest_.substr(1);
      const std::string_view thousands = take_while(ahead, is_digit);
      if (thousands.size() != 3) break;
      digits += thousands;
      rest_ = ahead;
    }
    std::string_view decimals;
    if (is_digit(peek(rest_, 1)) && take(rest_, ".")) decimals = take_while(rest_, is_digit);
    return multiply(from_digits(digits.append(decimals)),
                    invert(power_of_ten(Fraction{decimals.size()})));
  }

  /// "e-3", "* 10^3" or " million".
  MaybeFraction scale() {
    if (take(rest_, "e")) return power_of_ten(exponent());
    if (accept("*")) return accept("10") && accept("^") ? power_of_ten(exponent()) : std::nullopt;
    for (const auto& [word, zeros] : kScaleWords) {
      if (accept(word))
        return is_letter(peek(rest_)) ? std::nullopt : power_of_ten(Fraction{zeros});
    }
    return std::nullopt;
  }

  std::string_view& rest_;
  int depth_ = 0;
};

}  // namespace

std::optional<Rational> take_rational(std::string_view& text) {
  const MaybeFraction value = Parser(text).number();
  if (!value) return std::nullopt;
  const Integer divisor = gcd(value->numerator, value->denominator) * value->denominator.sign();
  return (value->numerator / divisor).str() + "/" + (value->denominator / divisor).str();
}

}  // namespace zerodrift::reward
