#pragma once

#include <string>
#include <string_view>

namespace zerodrift::reward {

/// The text without what changes only its look: Markdown emphasis, math delimiters, LaTeX's
/// spacing and font commands, and currency, percent and degree signs.
std::string strip_formatting(std::string_view text);

}  // namespace zerodrift::reward
