#include "train/run_folder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>
#include <vector>

#include "base/check.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCheckpoint = "checkpoint-";
constexpr std::string_view kSetAside = "superseded-";
// Folders being written, being replaced and being removed. A kill can leave any of them behind.
constexpr std::string_view kStaging = ".staging";
constexpr std::string_view kReplaced = ".replaced-";
constexpr std::string_view kRemoving = ".removing";

// run.json is last, so that a half-erased folder still counts as a run.
constexpr std::array kRunFiles = {"final",      "metrics.jsonl", "rollouts.jsonl", "experts.jsonl",
                                  "eval.jsonl", "report.html",   "run.json"};

std::vector<Path> entries(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

}  // namespace

std::map<int64_t, Path> list_checkpoints(const Path& folder) {
  std::map<int64_t, Path> found;
  if (!fs::is_directory(folder)) return found;
  for (const Path& entry : entries(folder)) {
    const std::string name = entry.filename().string();
    if (!name.starts_with(kCheckpoint) || !fs::is_directory(entry)) continue;
    int64_t step = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kCheckpoint.size(), end, step);
    if (parsed.ec == std::errc() && parsed.ptr == end) found[step] = entry;
  }
  return found;
}

RunFolder::RunFolder(Path path) : path_(std::move(path)) {
  make_folder(path_);
  lock_ = std::make_unique<File>(path_ / ".lock", File::Mode::kAppend);
  if (!lock_->try_lock()) fail("another run is using the folder '{}'", path_.string());
  fs::remove_all(path_ / kStaging);
  fs::remove_all(path_ / kRemoving);
  for (const Path& entry : entries(path_)) {
    const std::string name = entry.filename().string();
    if (!name.starts_with(kReplaced)) continue;
    const Path original = path_ / name.substr(kReplaced.size());
    if (fs::exists(original)) {
      remove(entry);
    } else {
      commit_rename(entry, original);
    }
  }
}

Path RunFolder::checkpoint_path(int64_t step) const {
  return path_ / fmt::format("{}{}", kCheckpoint, step);
}

bool RunFolder::holds_run() const {
  return !list_checkpoints(path_).empty() ||
         std::any_of(kRunFiles.begin(), kRunFiles.end(),
                     [&](const char* name) { return fs::exists(path_ / name); });
}

// Renaming first means that a half-removed folder is never found under its old name.
void RunFolder::remove(const Path& folder) const {
  commit_rename(folder, path_ / kRemoving);
  fs::remove_all(path_ / kRemoving);
}

void RunFolder::erase_run() const {
  prune_checkpoints(0);
  for (const char* name : kRunFiles) {
    if (fs::exists(path_ / name)) remove(path_ / name);
  }
}

void RunFolder::commit_folder(const Path& target,
                              const std::function<void(const Path&)>& fill) const {
  const Path staging = path_ / kStaging;
  try {
    make_folder(staging);
    fill(staging);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
    throw;
  }
  const Path replaced = path_ / fmt::format("{}{}", kReplaced, target.filename().string());
  if (fs::exists(target)) commit_rename(target, replaced);
  commit_rename(staging, target);
  if (fs::exists(replaced)) remove(replaced);
}

void RunFolder::prune_checkpoints(int64_t keep) const {
  for (auto all = list_checkpoints(path_); std::ssize(all) > keep; all.erase(all.begin())) {
    remove(all.begin()->second);
  }
}

int64_t RunFolder::set_aside_after(int64_t step) const {
  int64_t count = 0;
  for (const auto& [later, folder] : list_checkpoints(path_)) {
    if (later <= step) continue;
    Path aside = folder;
    while (fs::exists(aside))
      aside = path_ / fmt::format("{}{}", kSetAside, aside.filename().string());
    commit_rename(folder, aside);
    ++count;
  }
  return count;
}

}  // namespace zerodrift
