// Starting a run and resuming one: all that decides what becomes of the output folder.
#include <utility>

#include "base/progress.h"
#include "base/text.h"
#include "train/lineage.h"
#include "train/run.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

bool is_inside(const Path& inner, const Path& outer) {
  const Path relative = fs::weakly_canonical(inner).lexically_relative(fs::weakly_canonical(outer));
  return !relative.empty() && *relative.begin() != "..";
}

// A run's folder and a saved model are easily taken for checkpoints, and are not damaged ones.
Checkpoint open_fork_origin(const Path& folder) {
  if (fs::is_directory(folder) && !fs::exists(folder / kStateFile)) {
    const auto inside = list_checkpoints(folder);
    fail("fork_from is '{}', which is no checkpoint, as it has no {}; {}", folder.string(),
         kStateFile,
         inside.empty() ? "to start from weights alone, give them as the model"
                        : "name one, such as " + inside.rbegin()->second.string());
  }
  return Checkpoint::open(folder);
}

}  // namespace

void Run::make_loop() {
  setup_.executor.check_shared_folder(folder_.path());
  source_ = setup_.make_source(record_.length.total());
  loop_.emplace(setup_.executor, *source_, options_, record_.length, record_.inherited_steps());
}

void Run::check_replaceable(const std::string& refusal, const Path& checkpoint) const {
  const std::vector<Path> doomed = folder_.run_entries();
  if (doomed.empty()) return;
  if (!folder_.holds_run()) {
    std::vector<std::string> names;
    for (const Path& path : doomed) {
      if (checkpoint.empty() || !fs::equivalent(path, checkpoint))
        names.push_back(path.filename().string());
    }
    fail(
        "'{}' holds no zerodrift run, but has files under the names that one writes: {}; move "
        "them, or choose another output_dir",
        options_.output_dir, format_list(names));
  }
  if (!options_.overwrite_output_dir) throw InputError(refusal);
  const std::array<std::pair<Path, const char*>, 4> needed = {
      {{record_.model_folder, "the model being trained"},
       {policy_.model().adapters().spec().base, "the model being trained"},
       {options_.fork_from.value_or(""), "the checkpoint to fork from"},
       {checkpoint, "the checkpoint to resume from"}}};
  for (const Path& path : doomed) {
    for (const auto& [folder, what] : needed) {
      if (folder.empty() || !is_inside(folder, path)) continue;
      fail("overwrite_output_dir would delete {}, {}; choose another output_dir", folder.string(),
           what);
    }
  }
}

void Run::start() {
  check_replaceable(
      fmt::format("'{}' already holds a run; go on with resume_from_checkpoint, replace it with "
                  "overwrite_output_dir, or choose another output_dir",
                  options_.output_dir));
  if (options_.fork_from) fork(open_fork_origin(*options_.fork_from));
  make_loop();
  folder_.erase_run();
  record_.write(folder_.path());
}

void Run::fork(const Checkpoint& parent) {
  const Activity forking("forking");
  parent.fork(setup_.executor);
  record_.parent = parent.as_parent();
  const bool same_order = parent.record.dataset_digest == record_.dataset_digest &&
                          parent.record.options.seed == options_.seed;
  notice(fmt::format(
      "Forked from {}. Steps count from 1 again{}.", parent.folder.string(),
      same_order ? ", and the data starts over in the same order unless you change seed" : ""));
}

Checkpoint Run::find_checkpoint(const Path& checkpoint) const {
  if (!checkpoint.empty()) return Checkpoint::open(checkpoint);
  auto all = list_checkpoints(folder_.path());
  if (all.empty()) {
    fail(
        "there is no checkpoint in '{}' to resume from; to start from step 0, leave out "
        "resume_from_checkpoint{}",
        options_.output_dir, folder_.holds_run() ? " and set overwrite_output_dir" : "");
  }
  try {
    return Checkpoint::open(all.rbegin()->second);
  } catch (const InputError& error) {
    if (all.size() == 1) throw;
    fail("{}; to go on from the one before, set resume_from_checkpoint to {}", error.what(),
         std::next(all.rbegin())->second.string());
  }
}

void Run::resume(const Path& path) {
  const Activity resuming("resuming");
  const Checkpoint checkpoint = find_checkpoint(path);
  check_same_run(checkpoint.record, record_, checkpoint.digest());
  const Lineage lineage(folder_, checkpoint);
  if (!lineage.related()) {
    check_replaceable(
        fmt::format(
            "'{}' holds another run than the checkpoint {}; choose another output_dir, or set "
            "overwrite_output_dir",
            options_.output_dir, checkpoint.folder.string()),
        checkpoint.folder);
  }

  const int64_t total = record_.length.total();
  if (const std::string changes = data_changes(checkpoint.record, record_); !changes.empty()) {
    notice(fmt::format("Since the checkpoint, {}.", changes));
  }
  Json data = std::move(record_.data);
  const auto observation_length =
      std::max(record_.observation_length, checkpoint.record.observation_length);
  const auto agent_length = std::max(record_.agent_length, checkpoint.record.agent_length);
  record_ = checkpoint.record;
  record_.agent_length = agent_length;
  record_.observation_length = observation_length;
  record_.data = std::move(data);
  if (total > record_.length.total()) {
    notice(
        fmt::format("The run is extended from {} steps to {}; the learning rate follows the "
                    "longer schedule from here on.",
                    record_.length.total(), total));
    record_.length.extend(checkpoint.step(), total);
    record_.options = options_;
  }
  make_loop();
  checkpoint.load(*loop_);
  if (lineage.at_home()) saved_ = {checkpoint.step(), policy_.version()};

  if (!lineage.related()) folder_.erase_run();
  if (!folder_.holds_run()) record_.write(folder_.path());
  for (const std::string& text : lineage.rewind(checkpoint.step() < total)) notice(text);
  record_.write(folder_.path());
  notice(fmt::format("Resumed from {} at step {}.", checkpoint.folder.string(), checkpoint.step()));
}

}  // namespace zerodrift
