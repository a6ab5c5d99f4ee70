#include "train/run.h"

#include <chrono>
#include <utility>

#include "base/float_mode.h"
#include "base/text.h"
#include "train/lineage.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

bool is_inside(const Path& inner, const Path& outer) {
  const Path relative = fs::weakly_canonical(inner).lexically_relative(fs::weakly_canonical(outer));
  return !relative.empty() && *relative.begin() != "..";
}

int64_t completion_tokens(const Rollout& rollout) {
  int64_t tokens = 0;
  for (const Group& group : rollout.groups) {
    for (const Completion& completion : group.completions) tokens += std::ssize(completion.tokens);
  }
  return tokens;
}

}  // namespace

Run::Run(const RunSetup& setup, RunRecord record, DataOrder& data, const Callbacks& callbacks,
         std::atomic<bool>& save_requested)
    : setup_(setup),
      options_(setup.options),
      record_(std::move(record)),
      data_(data),
      callbacks_(callbacks),
      save_requested_(save_requested),
      folder_(options_.output_dir),
      logs_(folder_.path()) {}

void Run::notice(const std::string& text) {
  if (noticed_.insert(text).second) call_out(callbacks_.on_notice, text);
}

void Run::make_stepper() {
  if (setup_.crew != nullptr) setup_.crew->check_reach(folder_.path());
  const auto prompts = [this](int64_t batch) { return data_.batch(batch); };
  stepper_.emplace(setup_, RolloutSource{prompts, callbacks_.reward}, record_.length);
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
  const std::array<std::pair<Path, const char*>, 3> needed = {
      {{record_.model_folder, "the model being trained"},
       {setup_.policy.model().adapters().spec().base, "the model being trained"},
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
  make_stepper();
  folder_.erase_run();
  record_.write(folder_.path());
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
  record_ = checkpoint.record;
  record_.data = std::move(data);
  if (total > record_.length.total()) {
    notice(
        fmt::format("The run is extended from {} steps to {}; the learning rate follows the "
                    "longer schedule from here on.",
                    record_.length.total(), total));
    record_.length.extend(checkpoint.step(), total);
    record_.options = options_;
  }
  make_stepper();
  checkpoint.load(*stepper_);
  if (lineage.at_home()) saved_ = {checkpoint.step(), setup_.policy.version()};

  if (!lineage.related()) folder_.erase_run();
  if (!folder_.holds_run()) record_.write(folder_.path());
  for (const std::string& text : lineage.rewind(checkpoint.step() < total)) notice(text);
  record_.write(folder_.path());
  notice(fmt::format("Resumed from {} at step {}.", checkpoint.folder.string(), checkpoint.step()));
}

Outcome Run::train() {
  const int64_t total = record_.length.total();
  const int64_t last = std::min(total, options_.stop_after_steps.value_or(total));
  try {
    call_out(callbacks_.on_start, stepper_->steps_done());
    while (stepper_->steps_done() < last) {
      setup_.stop.throw_if_requested();
      step();
      if (save_is_due()) {
        stepper_->await_rewards();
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

  const bool stopped = stepper_->steps_done() < total;
  if (stopped || options_.save_steps > 0) save();
  if (!stopped) export_model();
  return {stepper_->steps_done(), stopped, setup_.policy.digest().hex()};
}

void Run::export_model() const {
  const Path final = folder_.path() / kFinalFolder;
  const auto save_to = [&](const Path& folder) {
    setup_.policy.save(folder, options_.save_dtype == "bfloat16");
  };
  // A finished run that is resumed has one already, to which the user may have added files.
  if (fs::exists(final)) return save_to(final);
  folder_.commit_folder(final, save_to);
}

void Run::step() {
  using Clock = std::chrono::steady_clock;
  const RolloutSchedule schedule(options_);
  const auto start = Clock::now();
  StepResult result = stepper_->step();
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();

  Metrics& metrics = result.lesson.metrics;
  const auto tokens = static_cast<double>(completion_tokens(result.graded.batch->rollout));
  metrics.set("step_time", seconds);
  metrics.set("tokens_per_second", tokens / static_cast<double>(schedule.slices) / seconds);
  metrics.set("epoch", static_cast<double>(result.step) /
                           static_cast<double>(data_.batches_per_epoch() * schedule.interval));
  // Until the logs have this step, a checkpoint would leave a gap in them.
  can_save_ = false;
  const std::string line = logs_.append(result, schedule);
  can_save_ = true;

  if (result.lesson.trained_tokens == 0) {
    notice(
        "A step learned nothing: every completion reached max_completion_length, and "
        "mask_truncated_completions leaves those out.");
  } else if (metrics.at("frac_reward_zero_std") == 1 && metrics.at("grad_norm") == 0) {
    notice("A step learned nothing: within each group, every completion got the same reward.");
  }
  call_out(callbacks_.on_step, line);
}

bool Run::save_is_due() {
  const int64_t every = steps_from(options_.save_steps, record_.length.total());
  return save_requested_.exchange(false) || (every > 0 && stepper_->steps_done() % every == 0);
}

void Run::save(bool prune) {
  const std::pair now(stepper_->steps_done(), setup_.policy.version());
  if (now == saved_) return;
  const Path path = folder_.checkpoint_path(now.first);
  can_save_ = false;  // a save that failed is not tried again on the way out
  folder_.commit_folder(path, [&](const Path& staging) {
    logs_.sync();
    Checkpoint::write(staging, record_, setup_.policy, *stepper_);
  });
  can_save_ = true;
  saved_ = now;
  if (prune && options_.save_total_limit) folder_.prune_checkpoints(*options_.save_total_limit);
  call_out(callbacks_.on_save, path);
}

}  // namespace zerodrift
