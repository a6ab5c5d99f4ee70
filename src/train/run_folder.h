#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "io/files.h"
#include "sources/examples/example_source.h"
#include "sources/rollouts/rollout_log.h"

namespace zerodrift {

inline constexpr const char* kRecordFile = "run.json";
inline constexpr const char* kFinalFolder = "final";
inline constexpr const char* kMetricsLog = "metrics.jsonl";
inline constexpr const char* kExpertsLog = "experts.jsonl";
// Those that the engine writes. The last speaks for all, so it is the last to gain a step and the
// first to lose one.
inline constexpr std::array kLogs = {kRolloutsLog, kLossesLog, kExamplesLog, kExpertsLog,
                                     kMetricsLog};

// The committed checkpoints in a run's folder, by step.
std::map<int64_t, Path> list_checkpoints(const Path& folder);

// A run's output folder, locked against other runs for as long as this lives.
class RunFolder {
 public:
  explicit RunFolder(Path path);

  const Path& path() const { return path_; }
  Path checkpoint_path(int64_t step) const;

  // A run writes its record first and erases it last, so that alone decides.
  bool holds_run() const;
  // What is here under the names that a run writes.
  std::vector<Path> run_entries() const;
  // Removes those, and nothing else.
  void erase_run() const;

  // Lets fill() write a staging folder, which then replaces `target` by a rename. If fill()
  // throws or the process dies, `target` is as it was.
  void commit_folder(const Path& target, const std::function<void(const Path&)>& fill) const;

  // Removes the oldest until `keep` are left, but never the newest or that of the step `spared`.
  void prune_checkpoints(int64_t keep, std::optional<int64_t> spared) const;
  // Moves these into a new folder here, which with copies of the record and the logs is a run's
  // folder of its own. Returns that folder.
  Path set_aside(std::span<const Path> folders) const;
  // Replaces the logs by those of another run's folder.
  void take_logs_from(const Path& other) const;

 private:
  void remove(const Path& folder) const;

  Path path_;
  std::unique_ptr<File> lock_;
};

}  // namespace zerodrift
