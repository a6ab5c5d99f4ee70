#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/json.h"
#include "kernels/contract.h"
#include "model/model.h"
#include "train/schedule.h"

namespace zerodrift {

// The version of what run folders and checkpoints store; docs/runs.md describes it.
inline constexpr int kFormatVersion = 1;

// The checkpoint that a run was forked from.
struct Parent {
  Path checkpoint;
  int64_t step = 0;
  std::string weights_digest;
  int64_t optimizer_steps = 0;  // that its moments have seen, those before its own fork included
};

// All that decides a run's result besides its rewards. It is run.json, and part of each checkpoint.
struct RunRecord {
  Options options;
  Path model_folder;
  Json config;                 // see defining_config
  std::string initial_digest;  // of the model's weights, which are the KL reference
  std::string dataset_digest;
  Json data;                   // Dataset::description
  int64_t longest_prompt = 0;  // or example
  RunLength length{{}};
  int64_t numerics_version = kNumericsVersion;
  std::map<std::string, std::string> hooks;  // see hook_names
  std::optional<Parent> parent;
  // In a run of episodes: the largest Environment::max_observation_length that it has had.
  std::optional<int64_t> observation_length;
  // In an agent's run: the largest max_model_len that it has had.
  std::optional<int64_t> agent_length;

  // Of the weights that the first step updates.
  const std::string& first_digest() const {
    return parent ? parent->weights_digest : initial_digest;
  }
  int64_t inherited_steps() const { return parent ? parent->optimizer_steps : 0; }

  Json to_json() const;
  // Throws InputError for a format version that this build does not have.
  static RunRecord from_json(const Json& json, const std::string& source);
  static RunRecord read(const Path& run_folder);
  void write(const Path& run_folder) const;

  // Throws InputError unless this build, with this model, computes what the run did.
  void check_arithmetic(const Json& model_config) const;
};

// Throws InputError unless `stored`, a record or a checkpoint's state, has this build's format.
void check_format(const Json& stored, const std::string& source);

// The model's config.json with all of its EOS ids, and without what saving it again may change.
Json defining_config(const Model& model);

// The result-defining options, config keys and facts about the data that differ, each with its two
// values.
Json differing_settings(const RunRecord& first, const RunRecord& second);

// "a was 1 and is now 2, ...", for the data's descriptions. Empty if they are equal.
std::string data_changes(const RunRecord& before, const RunRecord& after);

// Whether they began from the same model, data and options. Their lengths may differ.
bool same_origin(const RunRecord& first, const RunRecord& second);

// Throws InputError, naming what differs, unless `wanted` goes on with the run `stored`.
// `stored_digest` is that of the checkpoint's weights.
void check_same_run(const RunRecord& stored, const RunRecord& wanted,
                    const std::string& stored_digest);

}  // namespace zerodrift
