#include "train/run.h"

#include <chrono>
#include <utility>

#include "base/float_mode.h"
#include "base/progress.h"
#include "policy/model_files.h"

namespace zerodrift {

Run::Run(RunSetup setup, RunRecord record)
    : setup_(std::move(setup)),
      options_(setup_.options),
      policy_(setup_.executor.policy()),
      record_(std::move(record)),
      folder_(options_.output_dir),
      logs_(folder_.path()) {}

void Run::notice(const std::string& text) {
  if (noticed_.insert(text).second) call_out(setup_.callbacks.on_notice, text);
}

Outcome Run::train() {
  const int64_t total = record_.length.total();
  const int64_t last = std::min(total, options_.stop_after_steps.value_or(total));
  try {
    pass_on_notices();
    call_out(setup_.callbacks.on_start, loop_->steps_done());
    while (loop_->steps_done() < last) {
      setup_.stop.throw_if_requested();
      step();
      if (save_is_due()) {
        source_->settle();
        save();
      }
    }
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): saved below, like any early end
  } catch (...) {
    try {
      // The state that failed is not known to be better than the checkpoints before it.
      if (can_save_) save(false);
    } catch (const std::exception& error) {
      notice(fmt::format("No checkpoint could be saved: {}", error.what()));
    }
    throw;
  }

  const bool early = loop_->steps_done() < total;
  if (early || options_.save_steps > 0) save();
  const bool stopped = early && !setup_.finish_requested;
  if (!stopped) {
    if (setup_.callbacks.end_with_best) load_best();
    export_model();
  }
  return {loop_->steps_done(), stopped, policy_.digest().hex()};
}

std::optional<int64_t> Run::best_step() const {
  return setup_.callbacks.best_step ? call_for(setup_.callbacks.best_step) : std::nullopt;
}

void Run::pass_on_notices() {
  for (const std::string& text : setup_.executor.take_notices()) notice(text);
}

void Run::load_best() {
  const std::optional<int64_t> step = best_step();
  if (!step) return;
  save();  // the last weights are about to go
  const Path folder = folder_.checkpoint_path(*step);
  if (!std::filesystem::exists(folder)) {
    fail<RunError>("the best step is {}, but there is no {}; the last weights are in {}", *step,
                   folder.string(), folder_.checkpoint_path(loop_->steps_done()).string());
  }
  const Checkpoint best = Checkpoint::open(folder);
  if (best.digest() != policy_.digest().hex()) {
    setup_.executor.restore(best.folder, best.state.at("policy_version"), best.digest());
    pass_on_notices();
  }
  notice(fmt::format("The final model is the best one, that of step {}.", *step));
}

void Run::export_model() const {
  const Path final = folder_.path() / kFinalFolder;
  const auto save_to = [&](const Path& folder) {
    save_policy(policy_, folder, options_.save_dtype == "bfloat16");
  };
  // A finished run that is resumed has one already, to which the user may have added files.
  if (std::filesystem::exists(final)) return save_to(final);
  folder_.commit_folder(final, save_to);
}

void Run::step() {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  StepResult result = loop_->step();
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();

  Metrics& metrics = result.backward.metrics;
  metrics.set("step_time", seconds);
  metrics.set("tokens_per_second", result.report.tokens / seconds);
  metrics.set("epoch",
              static_cast<double>(result.step) / static_cast<double>(setup_.steps_per_epoch));
  // Until the logs have this step, a checkpoint would leave a gap in them.
  can_save_ = false;
  const std::string line = logs_.append(result, *source_);
  can_save_ = true;

  pass_on_notices();
  if (!result.report.notice.empty()) notice(result.report.notice);
  call_out(setup_.callbacks.on_step, line);
}

bool Run::save_is_due() {
  const int64_t every = steps_from(options_.save_steps, record_.length.total());
  return setup_.save_requested.exchange(false) || (every > 0 && loop_->steps_done() % every == 0);
}

void Run::save(bool prune) {
  const std::pair now(loop_->steps_done(), policy_.version());
  if (now == saved_) return;
  const Activity saving("checkpointing");
  source_->abandon();  // among ranks, fetching the weights would wait for the samplers
  const Path path = folder_.checkpoint_path(now.first);
  can_save_ = false;  // a save that failed is not tried again on the way out
  folder_.commit_folder(path, [&](const Path& staging) {
    logs_.sync();
    Checkpoint::write(staging, record_, setup_.executor, *loop_);
  });
  can_save_ = true;
  saved_ = now;
  if (prune && options_.save_total_limit)
    folder_.prune_checkpoints(*options_.save_total_limit, best_step());
  call_out(setup_.callbacks.on_save, path);
}

}  // namespace zerodrift
