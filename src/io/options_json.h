// Options to and from JSON, and their validation, all driven by options.def.
#pragma once

#include "io/json.h"
#include "zerodrift/options.h"

namespace zerodrift {

// The key under which options_from_json() takes Options::token_texts, and its value.
inline constexpr const char* kTokenTexts = "token_texts";
Json token_texts_to_json(const Options& options);

// Keys that are left out take their defaults. The result is valid.
Options options_from_json(const Json& values);

Json options_to_json(const Options& options);
// Only those that define the result.
Json result_options(const Options& options);

// Each option's own rule. Rules between options belong to the code that needs them.
void check_options(const Options& options);

// One entry per option, in the order of declaration.
Json option_schema();

}  // namespace zerodrift
