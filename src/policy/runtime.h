// What the sampler and the learner both start from.
#pragma once

#include <cstdint>
#include <string>

#include "base/stop.h"
#include "model/model.h"
#include "zerodrift/options.h"
#include "zerodrift/rollout.h"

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
  int64_t merged_groups = 1;        // most groups in a micro-batch
  int64_t taped_layers = 0;         // the last layers keep their tapes; the rest are recomputed
  int64_t running_sequences = 1;
  int64_t kv_pages = 0;
};

// The other ranks, as the sampler and the learner meet them.
class Peers {
 public:
  virtual ~Peers() = default;

  // Among the learners, who take one group each at a time.
  virtual int64_t position() const = 0;
  virtual int64_t size() const = 0;
  // Makes a stage's weights readable, in place of the last one's. All learners call it together.
  virtual void need(int64_t stage) = 0;

  // Null unless the experts are split. The ranks that share them must run every layer equally
  // often, with no rows if they have none; most() is the largest of their numbers.
  virtual ExpertExchange* experts() = 0;
  virtual int64_t most(int64_t own) = 0;
};

struct Runtime {
  Device& device;
  const Model& model;
  const Snapshot& snapshot;
  WorkLimits limits;
  const StopFlag* stop = nullptr;
  Peers* peers = nullptr;

  // A pass with no tape over `rows` rows.
  Pass pass(int64_t rows, std::vector<RowRun> runs = {}) const {
    Pass made{device, snapshot.weights, snapshot.precision, one_segment(rows, std::move(runs))};
    if (peers != nullptr) made.experts = peers->experts();
    return made;
  }
  void need(int64_t stage) const {
    if (peers != nullptr) peers->need(stage);
  }
  int64_t most(int64_t own) const { return peers != nullptr ? peers->most(own) : own; }
  void check_stop() const {
    if (stop != nullptr) stop->throw_if_requested();
  }
};

Precision precision_of(const std::string& dtype);

// The distribution that the options sample from and score under.
Filter token_filter(const Options& options, const ModelSpec& spec);

// Throws InputError, beginning with `what`, unless the prompt has tokens and the model knows them.
void check_prompt(const Tokens& prompt, const ModelSpec& spec, const std::string& what);

}  // namespace zerodrift
