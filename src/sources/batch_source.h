#pragma once

#include <exception>
#include <map>
#include <optional>
#include <string>

#include "io/json.h"
#include "learn/learner.h"

namespace zerodrift {

// The batch may no longer be trained on, so the step must begin again.
struct StaleBatch : std::exception {};

// What a source has to say about a finished step, besides its metrics.
struct BatchReport {
  double tokens = 0;                       // for tokens_per_second
  std::optional<int64_t> rollout_version;  // that sampled the batch
  std::map<std::string, double> user_metrics;
  std::string notice;  // for the user, unless it is empty
};

// Where a run's batches come from. For each step the loop calls next(), check(), confirm() and
// finish(), in that order. A step that fails begins again at next().
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The batch of the update that follows `step` others.
  virtual TrainingBatch next(int64_t step) = 0;
  // Throws if what the learner found must not be committed. After it, the weights may change.
  virtual void check(const BackwardResult& /*result*/) {}
  // Called while no other update can happen. Throws StaleBatch if one has made the batch unfit.
  virtual void confirm() {}
  // The update has been committed. Adds the batch's metrics to the result's.
  virtual BatchReport finish(BackwardResult& result) = 0;
  // Instead of finish(): the update was not finite, and the batch may be at fault.
  virtual void refused() {}
  // Appends the source's own record of the step that has just finished, which is numbered `step`.
  virtual void write_log(const Path& run_folder, int64_t step) const = 0;

  // Waits for work in progress, so that a checkpoint can hold its results.
  virtual void settle() {}
  // Ends the work in progress that a checkpoint does not hold, and that a resume will repeat.
  virtual void abandon() {}
  // Writes what the steps after the first `steps` depend on, and adds to the counters.
  virtual void save(const Path& checkpoint, int64_t steps, Json& counters) = 0;
  virtual void load(const Path& checkpoint, const Json& counters) = 0;
};

}  // namespace zerodrift
