#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "io/files.h"

namespace zerodrift {

// Keys come out sorted, so equal contents give equal text.
using Json = nlohmann::json;

// Both require an object. `source` names the text in messages.
Json parse_json(std::string_view text, const std::string& source);
Json read_json(const Path& path);

// Calls visit(line, its offset) from `offset` on, while it returns true. A last line that is
// unfinished is left out, and a file that is missing has no lines.
void read_json_lines(const Path& path, int64_t offset,
                     const std::function<bool(const Json&, int64_t)>& visit);

// Strict JSON on one line: NaN and infinity become null, and invalid UTF-8 is replaced.
std::string json_line(const Json& value);
// The same, indented, with a final newline.
std::string json_text(const Json& value);
void write_json(const Path& path, const Json& value);

}  // namespace zerodrift
