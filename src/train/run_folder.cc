#include "train/run_folder.h"

#include <charconv>
#include <utility>
#include <vector>

#include "base/check.h"
#include "io/json.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCheckpoint = "checkpoint-";
constexpr std::string_view kSetAside = "superseded-";
// Folders being written, being replaced and being removed. A kill can leave any of them behind.
constexpr std::string_view kStaging = ".staging";
constexpr std::string_view kReplaced = ".replaced-";
constexpr std::string_view kRemoving = ".removing";

// The Python package writes these.
constexpr const char* kEvaluationsLog = "eval.jsonl";
constexpr const char* kEvaluationRollouts = "eval_rollouts.jsonl";
constexpr const char* kReportFile = "report.html";

std::vector<Path> entries(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// The folders named `prefix` and a number.
std::map<int64_t, Path> numbered(const Path& folder, std::string_view prefix) {
  std::map<int64_t, Path> found;
  if (!fs::is_directory(folder)) return found;
  for (const Path& entry : entries(folder)) {
    const std::string name = entry.filename().string();
    if (!name.starts_with(prefix) || !fs::is_directory(entry)) continue;
    int64_t step = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + prefix.size(), end, step);
    if (parsed.ec == std::errc() && parsed.ptr == end) found[step] = entry;
  }
  return found;
}

void copy_logs(const Path& from, const Path& to) {
  const auto copy = [&](const char* name) {
    if (fs::exists(from / name)) {
      copy_whole_file(File(from / name, File::Mode::kRead), to / name);
    } else {
      fs::remove(to / name);
    }
  };
  copy(kEvaluationsLog);
  copy(kEvaluationRollouts);
  for (const char* name : kLogs) copy(name);
}

}  // namespace

std::map<int64_t, Path> list_checkpoints(const Path& folder) {
  return numbered(folder, kCheckpoint);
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
  try {
    return read_json(path_ / kRecordFile).contains("numerics_version");
  } catch (const InputError&) {
    return false;
  }
}

std::vector<Path> RunFolder::run_entries() const {
  std::vector<Path> found;
  for (const std::string_view prefix : {kCheckpoint, kSetAside}) {
    for (const auto& [number, folder] : numbered(path_, prefix)) found.push_back(folder);
  }
  for (const char* name :
       {kFinalFolder, kMetricsLog, kRolloutsLog, kLossesLog, kExamplesLog, kExpertsLog,
        kEvaluationsLog, kEvaluationRollouts, kReportFile, kRecordFile}) {
    if (fs::exists(path_ / name)) found.push_back(path_ / name);
  }
  return found;
}

// Renaming first means that a half-removed folder is never found under its old name.
void RunFolder::remove(const Path& folder) const {
  commit_rename(folder, path_ / kRemoving);
  fs::remove_all(path_ / kRemoving);
}

void RunFolder::erase_run() const {
  for (const Path& entry : run_entries()) remove(entry);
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

void RunFolder::prune_checkpoints(int64_t keep, std::optional<int64_t> spared) const {
  const auto all = list_checkpoints(path_);
  int64_t left = std::ssize(all);
  for (const auto& [step, folder] : all) {
    if (left <= keep || step == spared || step == all.rbegin()->first) continue;
    remove(folder);
    --left;
  }
}

Path RunFolder::set_aside(std::span<const Path> folders) const {
  const auto earlier = numbered(path_, kSetAside);
  Path aside =
      path_ / fmt::format("{}{}", kSetAside, earlier.empty() ? 1 : earlier.rbegin()->first + 1);
  commit_folder(aside, [&](const Path& staging) {
    if (holds_run()) write_file(staging / kRecordFile, read_file(path_ / kRecordFile));
    copy_logs(path_, staging);
  });
  for (const Path& folder : folders) commit_rename(folder, aside / folder.filename());
  return aside;
}

void RunFolder::take_logs_from(const Path& other) const { copy_logs(other, path_); }

}  // namespace zerodrift
