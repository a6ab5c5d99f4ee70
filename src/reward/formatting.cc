#include "reward/formatting.h"

#include <utility>
#include <vector>

#include "reward/ascii.h"

namespace zerodrift::reward {
namespace {

// The first match wins.
constexpr std::pair<std::string_view, std::string_view> kReplacements[] = {
    {"\\\\", "\\\\"}, {"\\{", "\\{"}, {"\\}", "\\}"}, {"^{\\circ}", " "}, {"^\\circ", " "},
    {"°", " "},       {"\\%", " "},   {"%", " "},     {"\\$", ""},        {"$", ""},
    {"€", ""},        {"£", ""},      {"¥", ""},      {"₹", ""},          {"`", ""},
    {"\\(", ""},      {"\\)", ""},    {"\\[", ""},    {"\\]", ""},        {"\\!", ""},
    {"\\,", ""},      {"\\;", " "},   {"\\ ", " "},   {"~", " "},         {"\u00a0", " "},
    {"\u202f", ""},   {"\u2009", ""}, {"{,}", ","},   {"\u2212", "-"},    {"\u2013", "-"},
    {"×", "*"},       {"·", "*"},     {"÷", "/"},     {"π", "\\pi "},     {"√", "\\sqrt "},
    {"²", "^2"},      {"³", "^3"},    {"±", "\\pm "}, {"½", " 1/2"},      {"¼", " 1/4"},
    {"¾", " 3/4"},
};

constexpr std::string_view kFonts =
    "text textbf textit textrm textnormal mathrm mathbf mathit mbox operatorname boldsymbol";

class Stripper {
 public:
  explicit Stripper(std::string_view text) : rest_(text) {}

  std::string run() && {
    while (!rest_.empty()) {
      if (!replace() && !command() && !stars() && !brace()) {
        out_ += rest_.front();
        rest_.remove_prefix(1);
      }
    }
    return std::move(out_);
  }

 private:
  bool replace() {
    for (const auto& [from, to] : kReplacements) {
      if (take(rest_, from)) {
        out_ += to;
        return true;
      }
    }
    return false;
  }

  bool command() {
    if (!take(rest_, "\\")) return false;
    const std::string_view name = take_while(rest_, is_letter);
    if (is_word_in(name, kFonts) && take(rest_, "{")) {
      brace_is_font_.push_back(true);
      if (is_letter(peek(rest_))) out_ += ' ';  // In 5\text{cm}, the letters are no variable.
    } else if (is_word_in(name, "dfrac tfrac")) {
      out_ += "\\frac";
    } else if (is_word_in(name, "times cdot")) {
      out_ += '*';
    } else if (!is_word_in(name, "left right displaystyle quad degree")) {
      out_.append("\\").append(name);
    }
    return true;
  }

  /// Stars are an operator between two operands, and otherwise emphasis.
  bool stars() {
    const size_t count = take_while(rest_, [](char c) { return c == '*'; }).size();
    if (count == 0) return false;
    const char before = out_.empty() ? '\0' : out_.back();
    const bool spaced = is_space(before) && is_space(peek(rest_));
    const bool tight = (is_digit(before) || before == ')') &&
                       (is_digit(peek(rest_)) || is_letter(peek(rest_)) || peek(rest_) == '(');
    if (spaced || tight) out_ += count == 1 ? '*' : '^';
    return true;
  }

  /// Drops the brace that closes a font command.
  bool brace() {
    if (peek(rest_) == '{') brace_is_font_.push_back(false);
    if (peek(rest_) != '}' || brace_is_font_.empty()) return false;
    const bool is_font = brace_is_font_.back();
    brace_is_font_.pop_back();
    return is_font && take(rest_, "}");
  }

  std::string_view rest_;
  std::string out_;
  std::vector<bool> brace_is_font_;
};

}  // namespace

std::string strip_formatting(std::string_view text) { return Stripper(text).run(); }

}  // namespace zerodrift::reward
