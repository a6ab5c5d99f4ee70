#include "train/training_loop.h"

#include <utility>

namespace zerodrift {

StepResult TrainingLoop::try_step() {
  BackwardResult result = executor_.forward_backward(source_.next(steps_));
  source_.check(result);

  const int64_t version = result.version + 1;
  const double learning_rate = length_.learning_rate(options_, steps_);
  const Executor::Commit commit{version, inherited_steps_ + steps_ + 1, learning_rate,
                                [&] { source_.confirm(); }};
  step_digest_ = executor_.commit(commit, result.metrics).hex();
  ++steps_;

  result.metrics.set("learning_rate", learning_rate);
  BatchReport report = source_.finish(result);
  return {steps_, version, step_digest_, std::move(report), std::move(result)};
}

// Recovery. A step begins again if someone else's apply_weight_update came before its commit.
StepResult TrainingLoop::step() {
  constexpr int kMostAttempts = 8;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    try {
      return try_step();
    } catch (const VersionTaken&) {
      continue;
    } catch (const StaleBatch&) {
      continue;
    } catch (const UpdateRefused&) {
      source_.refused();
      throw;
    }
  }
  fail<RunError>("step {} was overtaken by other weight updates {} times in a row", steps_ + 1,
                 kMostAttempts);
}

Json TrainingLoop::write_state(const Path& folder, std::vector<FileDigest>* hashed) {
  const std::vector<FileDigest> moments = executor_.write_moments(folder);
  if (hashed != nullptr) hashed->insert(hashed->end(), moments.begin(), moments.end());
  Json counters = {{"step", steps_}, {"step_digest", step_digest_}};
  source_.save(folder, steps_, counters);
  return counters;
}

void TrainingLoop::read_state(const Path& folder, const Json& counters, int64_t version,
                              const std::string& digest) {
  executor_.read_moments(folder);
  executor_.restore(folder, version, digest);
  source_.load(folder, counters);
  step_digest_ = counters.at("step_digest");
  steps_ = counters.at("step");
}

}  // namespace zerodrift
