#include "model/config_reader.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "io/json.h"

namespace zerodrift {
namespace {

// Keeps products of a few sizes far from overflow.
constexpr int64_t kLargestInteger = int64_t{1} << 30;

bool is_integer(const Json& value, int64_t least) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= static_cast<double>(least) && number <= kLargestInteger &&
         number == static_cast<double>(value.get<int64_t>());
}

}  // namespace

ConfigReader::ConfigReader(const Json& config, std::string source)
    : config_(&config), source_(std::move(source)) {}

void ConfigReader::refuse(const std::string& problem) const { fail("{}: {}", source_, problem); }

void ConfigReader::refuse_value(const Found& found, const std::string& expected) const {
  refuse(fmt::format("{} is {}, but must be {}", found.name, json_line(*found.value), expected));
}

ConfigReader::Found ConfigReader::find(const Key& key, bool required) const {
  Found found{key.names.front(), nullptr};
  for (const char* name : key.names) {
    const auto it = config_->find(name);
    if (it == config_->end() || it->is_null()) continue;
    if (found.value == nullptr) {
      found = {name, &*it};
    } else if (*found.value != *it) {
      refuse(fmt::format("{} is {} but {} is {}, and they mean the same", found.name,
                         json_line(*found.value), name, json_line(*it)));
    }
  }
  if (required && found.value == nullptr)
    refuse(fmt::format("{} is missing", fmt::join(key.names, " or ")));
  return found;
}

bool ConfigReader::has(const Key& key) const { return find(key, false).value != nullptr; }

bool ConfigReader::mentions(const char* name) const { return config_->contains(name); }

int64_t ConfigReader::integer(const Key& key, int64_t least,
                              std::optional<int64_t> fallback) const {
  const Found found = find(key, !fallback);
  if (found.value == nullptr) return fallback.value_or(0);
  if (!is_integer(*found.value, least)) {
    refuse_value(found, fmt::format("a whole number from {} to {}", least, kLargestInteger));
  }
  return *found.value;
}

double ConfigReader::number(const Key& key, std::optional<double> fallback) const {
  const Found found = find(key, !fallback);
  if (found.value == nullptr) return fallback.value_or(0);
  if (!found.value->is_number()) refuse_value(found, "a number");
  return *found.value;
}

double ConfigReader::positive(const Key& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (has(key) && !(value >= 1e-30 && value <= 1e30)) refuse_value(find(key, true), "above 0");
  return value;
}

bool ConfigReader::flag(const Key& key, bool fallback) const {
  const Found found = find(key, false);
  if (found.value == nullptr) return fallback;
  if (!found.value->is_boolean()) refuse_value(found, "true or false");
  return *found.value;
}

std::string ConfigReader::text(const Key& key, std::optional<std::string> fallback) const {
  const Found found = find(key, !fallback);
  if (found.value == nullptr) return std::move(fallback).value_or("");
  if (!found.value->is_string()) refuse_value(found, "text");
  return *found.value;
}

std::vector<int64_t> ConfigReader::integers(const Key& key) const {
  const Found found = find(key, false);
  if (found.value == nullptr) return {};
  const Json list = found.value->is_array() ? *found.value : Json::array({*found.value});
  if (!std::all_of(list.begin(), list.end(),
                   [](const Json& item) { return is_integer(item, 0); })) {
    refuse_value(found, "a list of whole numbers from 0 on");
  }
  return list.get<std::vector<int64_t>>();
}

std::vector<std::string> ConfigReader::texts(const Key& key) const {
  const Found found = find(key, false);
  if (found.value == nullptr) return {};
  const Json& list = *found.value;
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_string))) {
    refuse_value(found, "a list of texts");
  }
  return list.get<std::vector<std::string>>();
}

ConfigReader ConfigReader::section(const char* name) const {
  static const Json kEmpty = Json::object();
  const Found found = find(name, false);
  if (found.value != nullptr && !found.value->is_object()) refuse_value(found, "an object");
  ConfigReader inner(found.value != nullptr ? *found.value : kEmpty,
                     fmt::format("{}, in {}", source_, name));
  inner.merged_ = merged_;
  return inner;
}

ConfigReader ConfigReader::with_defaults(const ConfigReader& defaults) const {
  auto merged = std::make_shared<Json>(*defaults.config_);
  merged->update(*config_);
  ConfigReader reader(*merged, source_);
  reader.merged_ = std::move(merged);
  return reader;
}

ConfigReader ConfigReader::with_defaults(const char* defaults) const {
  return with_defaults({Json::parse(defaults), source_});
}

std::vector<std::string> ConfigReader::keys() const {
  std::vector<std::string> names;
  for (const auto& item : config_->items()) names.push_back(item.key());
  return names;
}

void ConfigReader::support_only(const char* name, std::initializer_list<const char*> values) const {
  const Found found = find(name, false);
  if (found.value == nullptr) return;
  std::string allowed;
  for (const char* value : values) {
    if (Json::parse(value) == *found.value) return;
    allowed += (allowed.empty() ? "; it must be " : " or ") + std::string(value);
  }
  refuse(fmt::format("{} = {} is not supported{}", name, json_line(*found.value), allowed));
}

}  // namespace zerodrift
