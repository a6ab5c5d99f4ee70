#include "generate/stop_strings.h"

#include <algorithm>

#include "base/check.h"

namespace zerodrift {

StopStrings StopStrings::of(const Options& options) {
  StopStrings stops{options.stop_strings};
  if (stops.texts.empty()) return stops;
  if (std::ranges::count(stops.texts, "") > 0) fail("stop_strings holds an empty text");
  if (options.token_texts.empty()) fail("stop_strings is set, but token_texts spells no token");
  for (const auto& [token, text] : options.token_texts) {
    stops.tokens.push_back(token);
    stops.spellings.push_back(text);
  }
  return stops;
}

bool StopStrings::completed_by(int32_t token, std::string& tail) const {
  const auto found = std::ranges::lower_bound(tokens, token);
  if (found == tokens.end() || *found != token) {
    tail.clear();
    return false;
  }
  return completes_stop_string(texts, spellings[found - tokens.begin()], tail);
}

bool completes_stop_string(std::span<const std::string> texts, const std::string& bytes,
                           std::string& tail) {
  tail += bytes;
  size_t longest = 0;
  for (const std::string& text : texts) {
    if (tail.find(text) != std::string::npos) return true;
    longest = std::max(longest, text.size());
  }
  tail.erase(0, tail.size() - std::min(tail.size(), longest));
  return false;
}

}  // namespace zerodrift
