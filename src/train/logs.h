// metrics.jsonl, rollouts.jsonl and experts.jsonl.
#pragma once

#include <map>
#include <string>

#include "train/stepper.h"

namespace zerodrift {

// A checkpoint makes the logs durable, and a resume cuts them back to its step. So no line is lost,
// doubled or torn, whenever the process died.
class LogWriter {
 public:
  explicit LogWriter(Path folder) : folder_(std::move(folder)) {}

  // Returns the line of metrics.jsonl.
  std::string append(const StepResult& result, const RolloutSchedule& schedule);

  void sync() const;
  // Removes what later steps wrote.
  void rewind(int64_t step) const;

 private:
  Path folder_;
};

using StepDigests = std::map<int64_t, std::string>;

// The weights' digest after each step whose line of metrics.jsonl is whole.
StepDigests logged_digests(const Path& folder);

// A batch as rollouts.jsonl has it.
struct LoggedBatch {
  int64_t first_step = 0;
  std::vector<Group> groups;
  std::vector<MaybeReward> rewards;
};

// Reads a run's logs, leaving out a last line that is unfinished.
class LogReader {
 public:
  explicit LogReader(const Path& folder);

  const StepDigests& digests() const { return digests_; }
  // Empty if the run did not reach it. Any thread may call it.
  LoggedBatch batch(int64_t index) const;

 private:
  Path rollouts_;
  StepDigests digests_;
  std::map<int64_t, int64_t> batch_offsets_;
};

}  // namespace zerodrift
