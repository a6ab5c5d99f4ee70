#pragma once

#include "train/run_record.h"
#include "train/training_loop.h"

namespace zerodrift {

inline constexpr const char* kStateFile = "state.json";

// A checkpoint is a model's or an adapter's folder with more files. Its state.json lists them all
// with checksums.
struct Checkpoint {
  // Checks every file. Throws InputError, naming the one that is missing or damaged.
  static Checkpoint open(const Path& folder);

  static void write(const Path& folder, const RunRecord& record, Executor& executor,
                    TrainingLoop& loop);

  // Publishes the stored version, verified by its digest, and sets the loop to go on from it.
  void load(TrainingLoop& loop) const;

  // Gives a new run the stored weights, as its version 0, and the moments.
  void fork(Executor& executor) const;
  Parent as_parent() const;

  int64_t step() const { return state.at("counters").at("step"); }
  std::string digest() const { return state.at("weights_digest"); }

  // What metrics.jsonl has for that step. apply_weight_update may have followed it.
  std::string step_digest() const { return state.at("counters").at("step_digest"); }

  Path folder;
  Json state;
  RunRecord record;
};

}  // namespace zerodrift
