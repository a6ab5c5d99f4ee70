#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace zerodrift::reward {

/// A number in lowest terms, as "-3/4" or "5/1", so that equal numbers are equal strings.
using Rational = std::string;

/// Removes a number from the front of unformatted text: a decimal (`1,250.00`, `1e-3`,
/// `2*10^3`, `1.5 million`), a fraction (`1/2`, `\frac{1}{2}`), a mixed number or an integer power.
/// Sums and products are not numbers: a model could score by repeating the question.
/// There is none if a denominator is 0, or if the number is too large or nested too deeply.
std::optional<Rational> take_rational(std::string_view& text);

}  // namespace zerodrift::reward
