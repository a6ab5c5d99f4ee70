#include "reward/final_answer.h"

#include "reward/ascii.h"

namespace zerodrift::reward {
namespace {

constexpr int kMaxMarkersPassedOver = 256;

enum class Marker { kNone, kBox, kHashes, kLabel, kPhrase };

bool is_emphasis_or_blank(char c) { return is_one_of(c, "*_ \t"); }

/// Removes a marker from the front of `text`.
Marker take_marker(std::string_view& text) {
  if (take(text, "####")) return Marker::kHashes;
  if (take(text, "\\boxed") || take(text, "\\fbox")) {
    take_while(text, is_space);
    return take(text, "{") ? Marker::kBox : Marker::kLabel;
  }
  const bool emphatic = peek(text) == 'A' || take(text, "final ");
  if (!take(text, "answer")) return Marker::kNone;
  take_while(text, is_emphasis_or_blank);
  if (take(text, ":") || take(text, "：")) return emphatic ? Marker::kLabel : Marker::kPhrase;
  return take(text, "is:") || take(text, "is ") ? Marker::kPhrase : Marker::kNone;
}

/// `text` starts after the opening brace.
std::optional<FinalAnswer> box_contents(std::string_view text) {
  int depth = 1;
  for (size_t i = 0; i < std::min(text.size(), kMaxAnswerLength); ++i) {
    if (text[i] == '\\') {
      ++i;  // \{ and \} do not nest.
    } else if (text[i] == '{') {
      ++depth;
    } else if (text[i] == '}' && --depth == 0) {
      return FinalAnswer{text.substr(0, i), false};
    }
  }
  return std::nullopt;
}

/// The rest of the line, or the next line if this one has only layout left.
FinalAnswer line_after(std::string_view text) {
  text = text.substr(0, kMaxAnswerLength);
  do {
    take_while(text, [](char c) { return is_space(c) || is_one_of(c, "*_$"); });
  } while (take(text, "\\[") || take(text, "\\("));
  return {text.substr(0, text.find_first_of("\r\n")), true};
}

bool holds_only_words(Marker marker, std::string_view line) {
  const bool heading = is_letter(peek(line)) && line.find('=') == line.npos;
  return !has_digit(line) || (marker == Marker::kHashes && heading);
}

/// "2. Multiply", as in a Markdown heading.
bool is_numbered_title(std::string_view line) {
  const size_t length = line.size();
  take_while(line, is_digit);
  if (line.size() == length || !(take(line, ". ") || take(line, ") "))) return false;
  take_while(line, is_emphasis_or_blank);
  return is_letter(peek(line));
}

}  // namespace

std::optional<FinalAnswer> find_final_answer(std::string_view text, bool expect_number) {
  // "The answer is" and "check our answer:" also turn up in reasoning, so such a phrase counts only
  // where no other marker does, and what looks like a numbered heading only after that.
  std::optional<FinalAnswer> phrase;
  std::optional<FinalAnswer> title;
  int passed_over = 0;
  for (size_t start = text.size(); start-- > 0 && passed_over < kMaxMarkersPassedOver;) {
    std::string_view rest = text.substr(start);
    const Marker marker = take_marker(rest);
    if (marker == Marker::kNone) continue;
    if (marker == Marker::kBox) return box_contents(rest);
    const FinalAnswer line = line_after(rest);
    if (marker == Marker::kHashes && is_numbered_title(line.text)) {
      if (!title) title = line;
    } else if (!expect_number || !holds_only_words(marker, line.text)) {
      if (marker != Marker::kPhrase) return line;
      if (!phrase) phrase = line;
    }
    ++passed_over;
  }
  if (phrase || title || text.size() > kMaxAnswerLength) return phrase ? phrase : title;
  return FinalAnswer{text, false};
}

}  // namespace zerodrift::reward
