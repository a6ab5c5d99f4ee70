#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace zerodrift {

// The engine's options; options.def lists and explains them. Whatever takes Options checks them,
// and throws InputError naming the one at fault.
struct Options {
  using Integer = int64_t;
  using Bytes = int64_t;
  using Real = double;
  using Text = std::string;
  template <class T>
  using Maybe = std::optional<T>;
  template <class T>
  using List = std::vector<T>;

#define ZD_OPTION(type, name, fallback, role, rule, help) type name = fallback;
#include "zerodrift/options.def"
#undef ZD_OPTION

  // The bytes that each token spells, which `stop_strings` needs. Tokens that can be no part of a
  // stop string may be left out.
  std::map<int32_t, std::string> token_texts;
};

}  // namespace zerodrift
