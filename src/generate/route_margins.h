#pragma once

#include <vector>

#include "generate/request.h"
#include "policy/runtime.h"

namespace zerodrift {

// For each token, how near its closest routing decision in any layer was to a tie; see
// lower_to_margins. It is infinite where no router had a choice.
std::vector<float> route_margins(const Runtime& runtime, const GeneratorLimits& limits,
                                 Indices tokens);

}  // namespace zerodrift
