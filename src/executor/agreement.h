// What ranks compare before they load any weights. All three are collective.
#pragma once

#include <string>

#include "comm/process_group.h"
#include "plan/rank_layout.h"
#include "policy/runtime.h"

namespace zerodrift {

// Throws InputError on every rank, naming what differs, unless all have the same options and data.
void check_ranks_agree(const ProcessGroup& all, const Options& options,
                       const std::string& data_digest);

// The same for the model's config. Its weights are compared once they are loaded.
void check_models_agree(const ProcessGroup& all, const Model& model);
// For `native`, which each rank settles by its own GPU.
void check_arithmetics_agree(const ProcessGroup& all, const std::string& arithmetic);

// Learners must cut their work alike, so all take the limits that need least memory.
WorkLimits common_limits(const ProcessGroup& all, const RankLayout& layout, const WorkLimits& own,
                         int64_t own_bytes);

}  // namespace zerodrift
