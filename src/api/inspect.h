// Questions about models and runs, for the command line. python/zerodrift/_engine.pyi describes
// the results.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "io/json.h"
#include "plan/step_estimate.h"
#include "zerodrift/options.h"

namespace zerodrift {

Json describe_plan(const Path& model_folder, const Options& given, int64_t prompt_length,
                   int64_t ranks = 1, std::optional<int64_t> observation_length = {},
                   bool agent = false, const StepAssumptions& assumed = {});

struct Replay {
  Path run_folder;
  Json options;       // only those that change no bit
  Path model_folder;  // if it has moved since the run
  Path checkpoint;    // to start from, instead of step 0
  std::function<void(int64_t step, const std::string& digest)> on_step;
};

// Returns the number of steps confirmed. Throws RunError at the first that differs.
int64_t verify_run(const Replay& replay);

Json diff_runs(const Path& first, const Path& second);

}  // namespace zerodrift
