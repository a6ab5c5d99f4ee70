// What the generator and the learner both start from.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/preemption.h"
#include "base/stop.h"
#include "model/model.h"
#include "zerodrift/options.h"

namespace zerodrift {

// One whole version of the policy. It never changes while anyone holds it.
struct Snapshot {
  int64_t version = 0;
  Digest digest;
  Precision precision = Precision::kFloat32;
  Weights weights;
};

// How work is cut up. None of it changes a bit.
struct WorkLimits {
  int64_t chunk_rows = kQueryTile;  // rows in a layer at once; at least kQueryTile
  int64_t head_rows = 1;            // rows of logits at once
  int64_t merged_packs = 1;         // most packs in a micro-batch
  int64_t taped_layers = 0;         // the last layers keep their tapes; the rest are recomputed
  int64_t running_sequences = 1;
  int64_t kv_pages = 0;
  int64_t parked_sequences = 0;     // episodes that keep their state while they wait, besides those
  bool overlaps_gradients = false;  // among ranks, partials travel while the next stage runs
};

// A model with weights on a device, ready to run.
struct Runtime {
  Device& device;
  const Model& model;
  const Snapshot& snapshot;
  WorkLimits limits;
  const StopFlag* stop = nullptr;
  // For a snapshot that does not hold every weight all the time. The first takes rows to experts
  // that are never here. The second is called before a stage runs, and fills in that stage's
  // weights; it is also told the stage that will follow, if there is one.
  ExpertDispatcher* dispatcher = nullptr;
  std::function<void(int64_t stage, std::optional<int64_t> next)> gather_weights;
  const Preemption* preemption = nullptr;  // by work that this gives way to

  // A pass with no tape over `rows` rows.
  Pass pass(int64_t rows, std::vector<RowRun> runs = {}) const {
    return {device, snapshot.weights, snapshot.precision, one_segment(rows, std::move(runs))};
  }
  void enter_stage(int64_t stage, std::optional<int64_t> next) const {
    if (gather_weights) gather_weights(stage, next);
  }
  void safe_point() const {
    if (preemption != nullptr) preemption->wait_while_active();
    if (stop != nullptr) stop->throw_if_requested();
  }
};

Precision precision_of(const std::string& dtype);
// Not for "native".
Arithmetic arithmetic_of(const std::string& name);

// The distribution that the options sample from and score under.
Filter token_filter(const Options& options, const ModelSpec& spec);

// Throws InputError, beginning with `what`, unless there are tokens and the model knows them.
void check_prompt(Indices prompt, const ModelSpec& spec, const std::string& what);

}  // namespace zerodrift
