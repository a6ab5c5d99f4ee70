#pragma once

#include <cstdint>
#include <optional>

#include "io/json.h"
#include "learn/gate.h"
#include "zerodrift/rollout.h"

namespace zerodrift {

// A rollout on its way from the sampler to the learner.
struct Batch {
  int64_t index = 0;
  Rollout rollout;
  std::optional<Drift> drift;  // measured under the rollout's own version
  std::optional<Scores> scores;
  bool recorded = false;  // it is in rollouts.jsonl
};

// These forms are stored in checkpoints, and cross into Python. Floats come back with equal bits.
void to_json(Json& json, const Completion& completion);
void from_json(const Json& json, Completion& completion);
void to_json(Json& json, const Group& group);
void from_json(const Json& json, Group& group);
void to_json(Json& json, const Rollout& rollout);
void from_json(const Json& json, Rollout& rollout);
void to_json(Json& json, const Batch& batch);
void from_json(const Json& json, Batch& batch);

inline Json json_or_null(const std::optional<double>& value) {
  return value ? Json(*value) : Json();
}
inline std::optional<double> number_or_none(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

}  // namespace zerodrift
