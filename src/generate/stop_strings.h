#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "zerodrift/options.h"

namespace zerodrift {

// The texts that end a completion. They are matched byte by byte against the completion's own
// tokens, so a match depends on nothing else that is being sampled.
struct StopStrings {
  // Throws InputError for an empty text, or if the options do not say what the tokens spell.
  static StopStrings of(const Options& options);

  // Whether `token` completes one of the texts. `tail` is what the completion has spelled lately:
  // it starts empty, and is kept up by each call.
  bool completed_by(int32_t token, std::string& tail) const;

  std::vector<std::string> texts;
  std::vector<int32_t> tokens;         // in ascending order; any other breaks a match
  std::vector<std::string> spellings;  // of those
};

// The same, for a token that spells `bytes`.
bool completes_stop_string(std::span<const std::string> texts, const std::string& bytes,
                           std::string& tail);

}  // namespace zerodrift
