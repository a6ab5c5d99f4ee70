#include "io/json.h"

#include <fstream>

#include "base/check.h"

namespace zerodrift {
namespace {

// Copying and printing recurse, so depth must be bounded.
constexpr int kMaxDepth = 128;

void check_depth(std::string_view text, const std::string& source) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if (c == ']' || c == '}') --depth;
    if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      fail("{} nests more than {} levels deep", source, kMaxDepth);
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("{} is in UTF-16; save it as UTF-8", source);
  }
  check_depth(text, source);
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    // The library's text begins with its own code, and may end by quoting raw bytes.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find("] ") + 2);
    fail("{} is not valid JSON: {}", source, reason.substr(0, reason.find("; last read")));
  }
  if (!value.is_object()) fail("{} must hold a JSON object, not {}", source, value.type_name());
  return value;
}

Json read_json(const Path& path) { return parse_json(read_file(path), path.string()); }

void read_json_lines(const Path& path, int64_t offset,
                     const std::function<bool(const Json&, int64_t)>& visit) {
  std::ifstream in(path, std::ios::binary);
  in.seekg(offset);
  for (std::string text; std::getline(in, text) && !in.eof(); offset += std::ssize(text) + 1) {
    const std::string source = fmt::format("the line at byte {} of {}", offset, path.string());
    try {
      if (!visit(parse_json(text, source), offset)) return;
    } catch (const Json::exception& error) {
      fail("{} is damaged: {}", source, error.what());
    }
  }
}

std::string json_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string json_text(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

void write_json(const Path& path, const Json& value) { write_file(path, json_text(value)); }

}  // namespace zerodrift
