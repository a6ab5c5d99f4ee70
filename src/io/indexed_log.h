#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/json.h"

namespace zerodrift {

// A log of JSON lines in which those with one value of an integer field stand together. It leaves
// out a last line that is unfinished.
class IndexedLog {
 public:
  IndexedLog(Path path, std::string field) : path_(std::move(path)), field_(std::move(field)) {
    read_json_lines(path_, 0, [&](const Json& line, int64_t offset) {
      offsets_.try_emplace(line.at(field_), offset);
      return true;
    });
  }

  // Calls visit() for the lines with this value, while it returns true. Any thread may call it.
  void read(int64_t value, const std::function<bool(const Json&)>& visit) const {
    if (!offsets_.contains(value)) return;
    read_json_lines(path_, offsets_.at(value), [&](const Json& line, int64_t) {
      return line.at(field_) == value && visit(line);
    });
  }

 private:
  Path path_;
  std::string field_;
  std::map<int64_t, int64_t> offsets_;
};

}  // namespace zerodrift
