#include "io/options_json.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <sstream>
#include <utility>

#include "base/check.h"
#include "base/text.h"

namespace zerodrift {
namespace {

struct Rule {
  static constexpr double kNone = std::numeric_limits<double>::infinity();
  double low = -kNone;
  double high = kNone;
  bool low_open = false;
  bool high_open = false;
  std::vector<std::string> choices;

  Rule up_to(double limit) const { return {low, limit, low_open, false}; }
  Rule below(double limit) const { return {low, limit, low_open, true}; }

  bool allows(double x) const {
    return std::isfinite(x) && (low_open ? x > low : x >= low) &&
           (high_open ? x < high : x <= high);
  }
  std::string describe() const {
    std::string text =
        low == -kNone ? "finite" : fmt::format("{} {}", low_open ? "above" : "at least", low);
    if (high != kNone) text += fmt::format(" and {} {}", high_open ? "below" : "at most", high);
    return text;
  }
};

Rule any() { return {}; }
Rule at_least(double low) { return {.low = low}; }
Rule above(double low) { return {.low = low, .low_open = true}; }
Rule within(double low, double high) { return {low, high}; }
template <class... Names>
Rule one_of(Names... names) {
  return {.choices = {names...}};
}

// The last two are the first two, for options that supervised training does not have.
enum OptionRole : uint8_t { kResult, kLayout, kGrpoResult, kGrpoLayout };

struct Declaration {
  std::string name;
  std::string type;  // as written in options.def
  OptionRole role;
  Rule rule;
  std::string help;
  Json (*get)(const Options&);
  void (*set)(Options&, const Json&);

  bool defines_result() const { return role == kResult || role == kGrpoResult; }
  bool is(const char* word) const { return type.find(word) != std::string::npos; }
};

template <class T>
Json to_value(const T& field) {
  return field;
}
template <class T>
Json to_value(const std::optional<T>& field) {
  return field ? Json(*field) : Json();
}
template <class T>
void from_value(const Json& value, T& field) {
  value.get_to(field);
}
template <class T>
void from_value(const Json& value, std::optional<T>& field) {
  field = value.is_null() ? std::nullopt : std::optional(value.get<T>());
}

const std::vector<Declaration>& declarations() {
  static const std::vector<Declaration> kAll = {
#define ZD_OPTION(type, name, fallback, role, rule, help) \
  {#name,                                                 \
   #type,                                                 \
   role,                                                  \
   rule,                                                  \
   help,                                                  \
   [](const Options& o) { return to_value(o.name); },     \
   [](Options& o, const Json& value) { from_value(value, o.name); }},
#include "zerodrift/options.def"
#undef ZD_OPTION
  };
  return kAll;
}

[[noreturn]] void refuse(const Declaration& option, const Json& value,
                         const std::string& expected) {
  const bool unprintable = value.is_number_float() && !std::isfinite(value.get<double>());
  fail("{} is {}, but must be {}", option.name,
       unprintable ? fmt::format("{}", value.get<double>()) : json_line(value), expected);
}

// "6GiB", "1.5 GB" or "1000000"; 0 if it is none such.
double parse_bytes(const std::string& text) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},       {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12},  {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40},
      {"k", 0x1p10}, {"m", 0x1p20},   {"g", 0x1p30},   {"t", 0x1p40}};
  std::istringstream in(text);
  in.imbue(std::locale::classic());
  double amount = 0;
  std::string unit;
  std::string rest;
  in >> amount >> unit >> rest;
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return rest.empty() && kUnits.contains(unit) ? amount * kUnits.at(unit) : 0;
}

// One value, or one item of a list, in the form that its field takes.
Json checked_item(const Declaration& option, const Json& value) {
  const Rule& rule = option.rule;
  if (option.is("bool")) {
    if (!value.is_boolean()) refuse(option, value, "true or false");
  } else if (option.is("Text")) {
    if (!value.is_string()) refuse(option, value, "text");
    if (!rule.choices.empty() && std::ranges::count(rule.choices, value.get<std::string>()) == 0) {
      refuse(option, value, "one of " + format_list(rule.choices));
    }
  } else if (option.is("Bytes")) {
    double bytes = value.is_number() ? value.get<double>() : 0;
    if (value.is_string()) bytes = parse_bytes(value);
    if (!(bytes >= 1 && bytes < 0x1p62)) refuse(option, value, "a size such as 6GiB or 500MB");
    return static_cast<int64_t>(bytes);
  } else {
    if (!value.is_number()) refuse(option, value, "a number");
    const auto number = value.get<double>();
    if (!rule.allows(number)) refuse(option, value, rule.describe());
    if (option.is("Integer") && (number != std::floor(number) || number >= 0x1p63)) {
      refuse(option, value, "a whole number below 2^63");
    }
  }
  return value;
}

Json checked(const Declaration& option, const Json& value) {
  if (value.is_null() && option.is("Maybe")) return value;
  if (!option.is("List")) return checked_item(option, value);
  if (!value.is_array()) refuse(option, value, "a list");
  Json items = Json::array();
  for (const Json& item : value) items.push_back(checked_item(option, item));
  return items;
}

std::map<int32_t, std::string> token_texts_from_json(const Json& values) {
  if (!values.is_object()) fail("{} must map token ids to their bytes", kTokenTexts);
  std::map<int32_t, std::string> texts;
  for (const auto& item : values.items()) {
    const auto refuse = [&] {
      fail("{} must map token ids to bytes in hexadecimal, but has {}: {}", kTokenTexts, item.key(),
           json_line(item.value()));
    };
    const auto parse = [&](const std::string& digits, int base) {
      uint32_t value = 0;
      const char* end = digits.data() + digits.size();
      const auto [last, error] = std::from_chars(digits.data(), end, value, base);
      if (error != std::errc() || last != end || !std::in_range<int32_t>(value)) refuse();
      return static_cast<int32_t>(value);
    };
    if (!item.value().is_string()) refuse();
    const std::string digits = item.value();
    if (digits.size() % 2 != 0) refuse();
    std::string& text = texts[parse(item.key(), 10)];
    for (size_t i = 0; i < digits.size(); i += 2) {
      text += static_cast<char>(parse(digits.substr(i, 2), 16));
    }
  }
  return texts;
}

const char* python_type(const Declaration& option) {
  if (option.is("bool")) return "bool";
  if (option.is("Text")) return "str";
  if (option.is("Bytes")) return "bytes";
  return option.is("Real") ? "float" : "int";
}

}  // namespace

// A token's bytes need not be UTF-8, so they are written in hexadecimal.
Json token_texts_to_json(const Options& options) {
  Json texts = Json::object();
  for (const auto& [token, text] : options.token_texts) {
    std::string digits;
    for (const char byte : text) digits += fmt::format("{:02x}", static_cast<uint8_t>(byte));
    texts[std::to_string(token)] = digits;
  }
  return texts;
}

Options options_from_json(const Json& values) {
  const std::vector<Declaration>& all = declarations();
  Options options;
  for (const auto& item : values.items()) {
    if (item.key() == kTokenTexts) {
      options.token_texts = token_texts_from_json(item.value());
      continue;
    }
    const auto option = std::find_if(all.begin(), all.end(),
                                     [&](const Declaration& d) { return d.name == item.key(); });
    if (option == all.end()) {
      std::vector<std::string> names;
      for (const Declaration& known : all) names.push_back(known.name);
      const std::string guess = nearest(item.key(), names);
      fail("unknown option {}{}", item.key(), guess.empty() ? "" : "; did you mean " + guess + "?");
    }
    option->set(options, checked(*option, item.value()));
  }
  return options;
}

Json options_to_json(const Options& options) {
  Json values;
  for (const Declaration& option : declarations()) values[option.name] = option.get(options);
  return values;
}

Json result_options(const Options& options) {
  Json values;
  for (const Declaration& option : declarations()) {
    if (option.defines_result()) values[option.name] = option.get(options);
  }
  return values;
}

void check_options(const Options& options) {
  for (const Declaration& option : declarations()) checked(option, option.get(options));
}

Json option_schema() {
  Json schema = Json::array();
  for (const Declaration& option : declarations()) {
    schema.push_back({{"name", option.name},
                      {"type", python_type(option)},
                      {"optional", option.is("Maybe")},
                      {"list", option.is("List")},
                      {"default", option.get(Options())},
                      {"choices", option.rule.choices},
                      {"defines_result", option.defines_result()},
                      {"grpo_only", option.role >= kGrpoResult},
                      {"help", option.help}});
  }
  return schema;
}

}  // namespace zerodrift
