// metrics.jsonl, rollouts.jsonl and experts.jsonl.
#pragma once

#include <array>
#include <fstream>
#include <map>
#include <string>

#include "train/stepper.h"

namespace zerodrift {

inline constexpr const char* kMetricsLog = "metrics.jsonl";
inline constexpr const char* kRolloutsLog = "rollouts.jsonl";
inline constexpr const char* kExpertsLog = "experts.jsonl";
inline constexpr std::array kLogs = {kMetricsLog, kRolloutsLog, kExpertsLog};

// A checkpoint notes the logs' sizes, and a resume cuts them back to those. So no line is lost,
// doubled or torn, whenever the process died.
class LogWriter {
 public:
  explicit LogWriter(Path folder) : folder_(std::move(folder)) {}

  // Returns the line of metrics.jsonl.
  std::string append(const StepResult& result, const RolloutSchedule& schedule);

  // Makes the logs durable, and returns their sizes.
  Json sync() const;
  // Logs that are missing are first copied from the `origin` folder. False if any is too short.
  bool rewind(const Json& sizes, const Path& origin) const;

 private:
  Path folder_;
};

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

  // By step.
  const std::map<int64_t, std::string>& digests() const { return digests_; }
  // Empty if the run did not reach it. Any thread may call it.
  LoggedBatch batch(int64_t index) const;

 private:
  Path rollouts_;
  std::map<int64_t, std::string> digests_;
  std::map<int64_t, int64_t> batch_offsets_;
};

}  // namespace zerodrift
