#pragma once

#include <atomic>
#include <optional>
#include <set>

#include "rollout/data_order.h"
#include "train/checkpoint.h"
#include "train/logs.h"
#include "train/run_folder.h"
#include "zerodrift/trainer.h"

namespace zerodrift {

// One call of Trainer::train or resume: the loop, and the files that it keeps.
class Run {
 public:
  Run(const RunSetup& setup, RunRecord record, DataOrder& data, const Callbacks& callbacks,
      std::atomic<bool>& save_requested);

  void start();
  // From the checkpoint at `path`, or from the newest if it is empty.
  void resume(const Path& path);
  Outcome train();

  // Passes a text to the user, the first time only.
  void notice(const std::string& text);

 private:
  Checkpoint find_checkpoint(const Path& checkpoint) const;
  // Throws InputError unless all that is in a new run's way may be erased: with `refusal` if the
  // user has yet to ask for that.
  void check_replaceable(const std::string& refusal, const Path& checkpoint = {}) const;
  void make_stepper();
  void step();
  void export_model() const;
  void save(bool prune = true);
  bool save_is_due();

  RunSetup setup_;
  const Options& options_;
  RunRecord record_;
  DataOrder& data_;
  const Callbacks& callbacks_;
  std::atomic<bool>& save_requested_;
  RunFolder folder_;
  LogWriter logs_;
  std::optional<Stepper> stepper_;
  std::pair<int64_t, int64_t> saved_{-1, -1};  // the step and version of the last checkpoint
  bool can_save_ = true;
  std::set<std::string> noticed_;
};

}  // namespace zerodrift
