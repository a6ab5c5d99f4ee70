#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace zerodrift {

// Typed, checked access to a model's config.json. A null value counts as absent, a getter without
// a fallback requires its key, and every error names the file, the key and the value.
class ConfigReader {
 public:
  // The spellings of one key. Those that are present must agree.
  struct Key {
    Key(const char* name) : names{name} {}  // NOLINT(google-explicit-constructor)
    Key(std::initializer_list<const char*> all) : names(all) {}
    std::vector<const char*> names;
  };

  // `config` must outlive the reader.
  ConfigReader(const nlohmann::json& config, std::string source);

  bool has(const Key& key) const;
  // Whether the key is written at all, even as null.
  bool mentions(const char* name) const;

  int64_t integer(const Key& key, int64_t least, std::optional<int64_t> fallback = {}) const;
  int64_t size(const Key& key, std::optional<int64_t> fallback = {}) const {
    return integer(key, 1, fallback);
  }
  double number(const Key& key, std::optional<double> fallback = {}) const;
  double positive(const Key& key, std::optional<double> fallback = {}) const;
  bool flag(const Key& key, bool fallback) const;
  std::string text(const Key& key, std::optional<std::string> fallback = {}) const;
  // One integer counts as a list of one.
  std::vector<int64_t> integers(const Key& key) const;
  std::vector<std::string> texts(const Key& key) const;
  // An empty section if it is absent.
  ConfigReader section(const char* name) const;
  std::vector<std::string> keys() const;
  // The same config, with the keys of `defaults` wherever it does not mention them. The text is a
  // JSON object.
  ConfigReader with_defaults(const ConfigReader& defaults) const;
  ConfigReader with_defaults(const char* defaults) const;

  // Refuses the key unless it is absent or has one of these values, written as JSON.
  void support_only(const char* name, std::initializer_list<const char*> values) const;
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  struct Found {
    const char* name;
    const nlohmann::json* value;  // null if absent
  };

  Found find(const Key& key, bool required) const;
  [[noreturn]] void refuse_value(const Found& found, const std::string& expected) const;

  const nlohmann::json* config_;
  std::string source_;
  std::shared_ptr<const nlohmann::json> merged_;  // owns `config_`, after with_defaults()
};

}  // namespace zerodrift
