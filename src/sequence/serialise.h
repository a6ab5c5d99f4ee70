// The one serialiser of trajectories, for checkpoints, rollouts.jsonl and Python. Floats come back
// with equal bits.
#pragma once

#include "io/json.h"
#include "sequence/trajectory.h"

namespace zerodrift {

// Format 1 names a trajectory's fields in two ways.
enum class Spelling : uint8_t {
  kRecord,  // ids, logprobs, finished, and any full_logprobs, own_prompt_ids and transcript
  kLog,     // completion_ids, logprobs, finish_reason
};

// If any token was fed there is also a completion_mask, which is 0 where the log-probs are null. An
// agent's has agent/requests, and perhaps agent/later_trajectories.
Json write_trajectory(const Trajectory& trajectory, Spelling spelling);
// Ignores other fields. Throws InputError if the lists differ in length.
Trajectory read_trajectory(const Json& json, Spelling spelling);

// For nlohmann::json, in the kRecord spelling.
void to_json(Json& json, const TrajectoryGroup& group);
void from_json(const Json& json, TrajectoryGroup& group);
void to_json(Json& json, const SampledGroups& sampled);
void from_json(const Json& json, SampledGroups& sampled);

}  // namespace zerodrift
