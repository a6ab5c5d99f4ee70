#pragma once

#include <string>
#include <vector>

#include "io/json.h"
#include "train/schedule.h"

namespace zerodrift {

// The version of what run folders and checkpoints store; docs/runs.md describes it.
inline constexpr int kFormatVersion = 1;

// All that decides a run's result besides its rewards. It is run.json, and part of each checkpoint.
struct RunRecord {
  Options options;
  Path model_folder;
  std::string initial_digest;  // of the weights that it started from, which are the KL reference
  std::string dataset_digest;
  int64_t longest_prompt = 0;
  RunLength length{{}};

  Json to_json() const;
  // Throws InputError for a format or numerics version that this build does not have.
  static RunRecord from_json(const Json& json, const std::string& source);
  static RunRecord read(const Path& run_folder);
  void write(const Path& run_folder) const;
};

// The result-defining options that differ, each with its two values.
Json differing_options(const Options& first, const Options& second);

// Throws InputError, naming what differs, unless `wanted` goes on with the run `stored`.
// `stored_digest` is that of the checkpoint's weights.
void check_same_run(const RunRecord& stored, const RunRecord& wanted,
                    const std::string& stored_digest);

}  // namespace zerodrift
