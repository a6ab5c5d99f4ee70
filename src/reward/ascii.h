#pragma once

#include <algorithm>
#include <string_view>

// <cctype> follows the process's locale, and a reward must not.
namespace zerodrift::reward {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr char to_lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c; }
constexpr bool is_letter(char c) { return to_lower(c) >= 'a' && to_lower(c) <= 'z'; }
constexpr bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
constexpr bool is_one_of(char c, std::string_view set) { return set.find(c) != set.npos; }

/// The character at `index`, or NUL past the end.
constexpr char peek(std::string_view text, size_t index = 0) {
  return index < text.size() ? text[index] : '\0';
}

constexpr bool has_digit(std::string_view text) {
  return std::any_of(text.begin(), text.end(), is_digit);
}

/// Removes and returns the leading characters that `accept` takes.
template <typename Predicate>
constexpr std::string_view take_while(std::string_view& text, Predicate accept) {
  size_t length = 0;
  while (length < text.size() && accept(text[length])) ++length;
  const std::string_view taken = text.substr(0, length);
  text.remove_prefix(length);
  return taken;
}

/// Removes `prefix`, given in lower case, if the text starts with it in any case.
constexpr bool take(std::string_view& text, std::string_view prefix) {
  for (size_t i = 0; i < prefix.size(); ++i) {
    if (to_lower(peek(text, i)) != prefix[i]) return false;
  }
  text.remove_prefix(prefix.size());
  return true;
}

/// Whether `word` is, in any case, one of the space-separated lower-case `words`.
constexpr bool is_word_in(std::string_view word, std::string_view words) {
  while (!words.empty()) {
    std::string_view rest = word;
    if (take(rest, take_while(words, [](char c) { return c != ' '; })) && rest.empty()) return true;
    take_while(words, is_space);
  }
  return false;
}

}  // namespace zerodrift::reward
