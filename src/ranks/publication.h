#pragma once

#include <span>

#include "plan/rank_layout.h"
#include "policy/master.h"
#include "ranks/orders.h"

namespace zerodrift {

// Holds the samplers' claims, by rank, against the master's digests. Each must claim once every
// tensor that it samples with, and no other, so a replica claims each expert slice exactly once.
// Returns the expert slices verified in a replica. Throws RunError, naming the tensor at fault.
int64_t verify_claims(std::span<const Claims> claims, const RankLayout& layout,
                      const Parameters& parameters, const Master& master);

}  // namespace zerodrift
