#include "rollout/pipeline.h"

#include <chrono>
#include <utility>

#include "rollout/advantages.h"

namespace zerodrift {
namespace {

constexpr int kMostAttempts = 8;

bool is_ready(const std::shared_future<Scores>& scores, int milliseconds) {
  return scores.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
}

}  // namespace

RolloutSchedule::RolloutSchedule(const Options& options)
    : groups_per_step(options.prompts_per_step),
      slices(options.rollout_slices),
      interval(options.rollout_interval.value_or(slices)),
      ahead(options.rollout_ahead),
      max_lag(interval * (ahead + 1) - 1) {
  if (interval % slices != 0) {
    fail("rollout_interval is {}, but must be a multiple of rollout_slices ({})", interval, slices);
  }
  if (options.rollout_max_policy_lag.value_or(max_lag) < max_lag) {
    fail(
        "rollout_max_policy_lag is {}, but rollout_interval {} with rollout_ahead {} needs at "
        "least {}",
        options.rollout_max_policy_lag.value_or(0), interval, ahead, max_lag);
  }
  max_lag = options.rollout_max_policy_lag.value_or(max_lag);
}

RolloutPipeline::RolloutPipeline(const PolicyStore& policy, Crew& crew, const Options& options,
                                 RolloutSource source, int64_t total_steps, const StopFlag& stop)
    : crew_(crew),
      options_(options),
      source_(std::move(source)),
      schedule_(options),
      total_steps_(total_steps),
      stop_(stop),
      cache_(policy, schedule_.max_lag) {}

void RolloutPipeline::generate(int64_t index) {
  finish_sampling();
  std::vector<Group> prompts = source_.prompts(index);
  // If the learner may have moved on before it sees this batch, a group is gated under the batch's
  // own version. Otherwise the update itself gates every token.
  std::optional<int64_t> gated;
  if (schedule_.max_lag > 0 && !prompts.empty()) gated = index % std::ssize(prompts);
  sampling_index_ = index;
  sampling_ = crew_.sample(std::move(prompts), index, gated);
  if (sampling_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) finish_sampling();
}

void RolloutPipeline::finish_sampling() {
  if (!sampling_.valid()) return;
  auto [rollout, drift] = sampling_.get();
  if (!cache_.accept(rollout)) return;
  in_flight_[sampling_index_] = {
      std::make_shared<Batch>(Batch{sampling_index_, std::move(rollout), drift}), {}};
  start_scoring();
}

void RolloutPipeline::start_scoring() {
  for (auto& [index, flight] : in_flight_) {
    const int64_t step = schedule_.first_step_of(index);
    if (flight.batch->scores || flight.scores.valid() || step >= total_steps_) continue;
    flight.scores = worker_.submit([this, step, batch = flight.batch] {
      Scores scores = source_.reward(batch->rollout, step);
      check_scores(scores, batch->rollout.groups.size() * options_.num_generations, options_);
      return scores;
    });
  }
}

void RolloutPipeline::await(InFlight& flight) {
  if (flight.batch->scores || !flight.scores.valid()) return;
  // A stop may be asked for by a signal handler, which can only set a flag.
  while (!is_ready(flight.scores, 10)) stop_.throw_if_requested();
  try {
    flight.batch->scores = flight.scores.get();
  } catch (...) {
    stop_.throw_if_requested();  // a reward that was cancelled for the stop is no failure
    throw;
  }
}

std::shared_ptr<Batch> RolloutPipeline::batch_for(int64_t step) {
  const int64_t index = schedule_.batch_of(step);
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    finish_sampling();
    start_scoring();
    std::shared_ptr<Batch> cached = cache_.reuse(index);
    for (int64_t i = cached ? index + 1 : index; i <= index + schedule_.ahead; ++i) {
      if (!in_flight_.contains(i)) generate(i);
    }
    if (cached) return cached;
    if (sampling_index_ == index) finish_sampling();
    const auto flight = in_flight_.find(index);
    if (flight == in_flight_.end()) continue;
    await(flight->second);
    std::shared_ptr<Batch> batch = in_flight_.extract(flight).mapped().batch;
    if (cache_.insert(batch)) return batch;
  }
  fail<RunError>(
      "the rollouts for step {} went stale {} times in a row: the weights change faster than "
      "rollout_max_policy_lag ({}) allows",
      step + 1, kMostAttempts, schedule_.max_lag);
}

void RolloutPipeline::await_rewards() {
  for (auto& [index, flight] : in_flight_) await(flight);
}

void RolloutPipeline::forget_rewards() {
  for (auto& [index, flight] : in_flight_) flight.batch->scores.reset();
}

void RolloutPipeline::score_again(const std::shared_ptr<Batch>& batch) {
  cache_.reset(cache_.dropped());
  batch->scores.reset();
  in_flight_[batch->index] = {batch, {}};
}

void RolloutPipeline::write_batches(const Path& path, int64_t step) {
  finish_sampling();
  StagedFile staged(path);
  const auto write = [&](const Batch& batch) { staged.file().write(json_line(batch) + "\n"); };
  if (const auto held = cache_.peek(); held && held->index >= schedule_.batch_of(step)) {
    write(*held);
  }
  for (auto& [index, flight] : in_flight_) {
    try {
      if (flight.scores.valid() && is_ready(flight.scores, 0)) await(flight);
    } catch (...) {  // NOLINT(bugprone-empty-catch): stored unscored, to be scored after a resume
    }
    write(*flight.batch);
  }
  staged.commit();
}

void RolloutPipeline::read_batches(const Path& path) {
  read_json_lines(path, 0, [&](const Json& stored, int64_t) {
    const auto batch = std::make_shared<Batch>(stored.get<Batch>());
    in_flight_[batch->index] = {batch, {}};
    return true;
  });
}

}  // namespace zerodrift
