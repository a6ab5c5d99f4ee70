#pragma once

#include <string>

#include "executor/executor.h"
#include "sources/batch_source.h"
#include "train/schedule.h"

namespace zerodrift {

struct StepResult {
  int64_t step = 0;  // from 1
  int64_t policy_version = 0;
  std::string weights_digest;
  BatchReport report;
  BackwardResult backward;  // its metrics are all of the step's numbers
};

// Makes a run's updates, between the executor's begin_run() and end_run().
class TrainingLoop {
 public:
  // A fork's moments have seen `inherited_steps` updates before its own.
  TrainingLoop(Executor& executor, BatchSource& source, const Options& options, RunLength length,
               int64_t inherited_steps = 0)
      : executor_(executor),
        source_(source),
        options_(options),
        length_(std::move(length)),
        inherited_steps_(inherited_steps) {}

  int64_t steps_done() const { return steps_; }

  // One whole update. If it throws, the step count and the live version are as they were.
  StepResult step();

  // Writes the moments and the source's state, and returns the counters. Appends to `hashed` the
  // digests that the files' writers took.
  Json write_state(const Path& folder, std::vector<FileDigest>* hashed = nullptr);
  // Goes back to that state, and to the weights beside it, which must have `digest`.
  void read_state(const Path& folder, const Json& counters, int64_t version,
                  const std::string& digest);

 private:
  StepResult try_step();

  Executor& executor_;
  BatchSource& source_;
  const Options& options_;
  RunLength length_;
  int64_t inherited_steps_;
  int64_t steps_ = 0;
  std::string step_digest_;  // of the weights that the last step made
};

}  // namespace zerodrift
