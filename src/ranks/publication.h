#pragma once

#include <span>

#include "plan/rank_layout.h"
#include "policy/master.h"
#include "ranks/orders.h"

namespace zerodrift {

// Holds the samplers' claims, by rank, against the master's digests. In each replica, every
// expert's projection must be claimed exactly once, and every other tensor once by each rank.
// Returns the expert slices verified in a replica. Throws RunError, naming the tensor at fault.
int64_t verify_claims(std::span<const Claims> claims, const RankLayout& layout,
                      const Parameters& parameters, const Master& master);

}  // namespace zerodrift
