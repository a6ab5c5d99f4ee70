#include "train/lineage.h"

#include <algorithm>

#include "base/text.h"
#include "train/logs.h"

namespace zerodrift {

namespace fs = std::filesystem;

Lineage::Lineage(const RunFolder& folder, const Checkpoint& checkpoint)
    : folder_(folder),
      step_(checkpoint.step()),
      origin_(fs::canonical(checkpoint.folder).parent_path()),
      at_home_(fs::equivalent(origin_, folder.path())),
      shared_steps_(step_) {
  const auto leads_to_checkpoint = [&](const StepDigests& digests) {
    return digests.contains(step_) && digests.at(step_) == checkpoint.step_digest();
  };
  const StepDigests here = logged_digests(folder.path());
  const StepDigests there = logged_digests(origin_);
  // Without a record, only what is evidently this run's may lie beside the checkpoint.
  const auto is_checkpoint = [](const Path& path) { return fs::exists(path / kStateFile); };
  const bool begun_alike =
      folder.holds_run() ? same_origin(RunRecord::read(folder.path()), checkpoint.record)
                         : at_home_ && (leads_to_checkpoint(here) ||
                                        std::ranges::all_of(folder.run_entries(), is_checkpoint));
  // Rewards that do not repeat can part two runs that began alike. Each then has its own logs.
  related_ = begun_alike &&
             (!here.contains(step_) || leads_to_checkpoint(here) || leads_to_checkpoint(there));
  if (related_ && leads_to_checkpoint(here)) return;
  logs_from_origin_ = !at_home_ && leads_to_checkpoint(there);
  if (!logs_from_origin_) return;
  const auto parting = std::ranges::mismatch(here, there).in1;
  parted_ = related_ && parting != here.end();
  shared_steps_ = std::min(step_, parting == here.begin() ? 0 : std::prev(parting)->first);
}

std::vector<std::string> Lineage::rewind(bool steps_left) const {
  std::vector<std::string> notices;
  std::vector<Path> later;
  for (const auto& [step, path] : list_checkpoints(folder_.path())) {
    if (step > shared_steps_) later.push_back(path);
  }
  const Path final = folder_.path() / kFinalFolder;
  if (fs::exists(final) && (steps_left || !later.empty() || logs_from_origin_))
    later.push_back(final);
  if (!later.empty() || parted_) {
    std::vector<std::string> names;
    if (parted_) names.emplace_back("the logs of another branch");
    for (const Path& path : later) names.push_back(path.filename().string());
    notices.push_back(
        fmt::format("Moved to {}: {}.", folder_.set_aside(later).string(), format_list(names)));
  }

  const LogWriter logs(folder_.path());
  logs.rewind(shared_steps_);
  if (logs_from_origin_) {
    folder_.take_logs_from(origin_);
    logs.rewind(step_);
  }
  if (std::ssize(logged_digests(folder_.path())) < step_ ||
      (step_ > 0 && !fs::exists(folder_.path() / kRolloutsLog) &&
       !fs::exists(folder_.path() / kExamplesLog))) {
    notices.emplace_back("The logs of the steps before this checkpoint are missing or cut short.");
  }
  return notices;
}

}  // namespace zerodrift
