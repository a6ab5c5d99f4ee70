#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "io/files.h"

namespace zerodrift {

// The committed checkpoints in a run's folder, by step.
std::map<int64_t, Path> list_checkpoints(const Path& folder);

// A run's output folder, locked against other runs for as long as this lives.
class RunFolder {
 public:
  explicit RunFolder(Path path);

  const Path& path() const { return path_; }
  Path checkpoint_path(int64_t step) const;

  bool holds_run() const;
  // Removes what a run writes, and nothing else.
  void erase_run() const;

  // Lets fill() write a staging folder, which then replaces `target` by a rename. If fill()
  // throws or the process dies, `target` is as it was.
  void commit_folder(const Path& target, const std::function<void(const Path&)>& fill) const;

  void prune_checkpoints(int64_t keep) const;
  // Renames the checkpoints after `step` so that no resume finds them. Returns how many.
  int64_t set_aside_after(int64_t step) const;

 private:
  void remove(const Path& folder) const;

  Path path_;
  std::unique_ptr<File> lock_;
};

}  // namespace zerodrift
