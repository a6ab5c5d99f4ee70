#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "train/checkpoint.h"
#include "train/logs.h"
#include "train/run_folder.h"
#include "zerodrift/trainer.h"

namespace zerodrift {

// What stays the same from a run's start to its end.
struct RunSetup {
  Executor& executor;
  const Options& options;
  // Given the run's length, which a resume may extend.
  std::function<std::unique_ptr<BatchSource>(int64_t total_steps)> make_source;
  int64_t steps_per_epoch = 1;
  const Callbacks& callbacks;
  const StopFlag& stop;
  std::atomic<bool>& save_requested;
  std::atomic<bool>& finish_requested;  // it comes with a stop
};

// One call of Trainer::train or resume: the steps, and the files that they leave. run_start.cc has
// all that comes before the first step.
class Run {
 public:
  Run(RunSetup setup, RunRecord record);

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
  void fork(const Checkpoint& parent);
  void make_loop();
  void step();
  std::optional<int64_t> best_step() const;
  void pass_on_notices();  // the executor's
  void load_best();
  void export_model() const;
  void save(bool prune = true);
  bool save_is_due();

  RunSetup setup_;
  const Options& options_;
  const PolicyStore& policy_;
  RunRecord record_;
  RunFolder folder_;
  LogWriter logs_;
  std::unique_ptr<BatchSource> source_;
  std::optional<TrainingLoop> loop_;
  std::pair<int64_t, int64_t> saved_{-1, -1};  // the step and version of the last checkpoint
  bool can_save_ = true;
  std::set<std::string> noticed_;
};

}  // namespace zerodrift
