#pragma once

#include <cstdint>

#include "model/model.h"

namespace zerodrift {

// Whether the model in `folder` looks never to have been trained to write `token`. Such tokens are
// only ever wrong answers, so their rows of the head all get one gradient, while weight decay
// erases where they began: each ends as a near copy of the others, or was left at zero.
bool is_untrained_token(const Path& folder, int64_t token);

}  // namespace zerodrift
