#pragma once

#include <string>
#include <vector>

#include "io/json.h"
#include "support/folder.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {

// A run through the public interface, in a folder of its own. Each call builds a new Trainer, as a
// new process would. Under supervised options it has examples, and no reward.
struct Job {
  explicit Job(const Options& given = tiny_options(), Path model_folder = tiny_model("qwen3_moe"));

  Outcome train() const { return Trainer(model, options, dataset).train(callbacks); }
  Outcome resume(const Path& checkpoint = {}) const {
    return Trainer(model, options, dataset).resume(callbacks, checkpoint);
  }

  std::vector<Json> lines(const std::string& log) const;
  // One field of each of those lines.
  Json column(const std::string& log, const std::string& field) const;
  // All that the run wrote and that must repeat: its logs, without times, and its final model.
  std::string record() const;

  TempFolder folder;
  Path model;
  Options options;
  Dataset dataset = tiny_dataset({5, 9, 3, 1, 7});
  Callbacks callbacks;
  std::string notices;  // a line each
};

}  // namespace zerodrift::test
