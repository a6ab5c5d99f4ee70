#pragma once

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

// Strict JSON on one line: NaN and infinity become null, and invalid UTF-8 is replaced.
std::string json_line(const Json& value);
void write_json(const Path& path, const Json& value);

}  // namespace zerodrift
