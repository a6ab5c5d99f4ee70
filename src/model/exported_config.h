#pragma once

#include "io/json.h"

namespace zerodrift {

// A model's config.json as it is saved: without quantisation, and spelled so that transformers
// reads in it what the engine does. Applying it twice changes nothing more.
Json exported_config(Json config);

// Sets the dtype keys that the config has, its own and those of a wrapper's parts. Null removes
// them.
void set_dtype(Json& config, const Json& dtype);

bool declares_bfloat16(const Json& config);

}  // namespace zerodrift
