#pragma once

#include <cstdint>
#include <vector>

#include "kernels/arguments.h"

namespace zerodrift {

// The rank of the least likely token that the filter keeps, found by selection instead of a sort.
// `weights` are the tokens' probabilities divided by the largest; `ranks` is working memory.
uint64_t find_last_kept(const Filter& filter, const float* logits, const float* weights,
                        std::vector<uint64_t>& ranks);

}  // namespace zerodrift
