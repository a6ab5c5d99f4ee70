// Wording for messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace zerodrift {

// "1.50 GiB"
std::string format_bytes(int64_t bytes);

// "[3, 5]"
std::string format_shape(std::span<const int64_t> shape);

// "a, b, c"
std::string format_list(std::span<const std::string> items);

// The candidate that `word` most likely misspells, or "" if none is close.
std::string nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace zerodrift
