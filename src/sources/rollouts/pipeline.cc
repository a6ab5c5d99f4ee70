#include "sources/rollouts/pipeline.h"

#include <chrono>
#include <utility>

#include "base/float_mode.h"
#include "sources/batch_source.h"
#include "sources/rollouts/advantages.h"
#include "sources/rollouts/dynamic_sampling.h"

namespace zerodrift {
namespace {

constexpr int kMostAttempts = 8;

template <class Future>
bool is_ready(const Future& future, int milliseconds) {
  return future.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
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

RolloutPipeline::RolloutPipeline(Executor& executor, const Options& options, RolloutTask task,
                                 int64_t total_steps, const StopFlag& stop)
    : executor_(executor),
      options_(options),
      task_(std::move(task)),
      schedule_(options),
      total_steps_(total_steps),
      stop_(stop),
      cache_(executor.policy().versions(), schedule_.max_lag) {}

void RolloutPipeline::generate(int64_t index) {
  finish_sampling();
  sampling_index_ = index;
  sampling_ = sample(index, 0, {});
  if (is_ready(sampling_, 0)) finish_sampling();
}

// The result is deferred while other ranks are at work on it. `drawn` are the earlier tries'
// groups.
std::future<Batch> RolloutPipeline::sample(int64_t index, int64_t attempt,
                                           std::span<const ScoredGroup> drawn) {
  // The batches before these have been trained on, so their rewards are in, whatever the timing.
  PromptRequest wanted{index, attempt, history_.before(index - schedule_.ahead)};
  wanted.history.insert(wanted.history.end(), drawn.begin(), drawn.end());
  rpc::Sample request{group_sampling(options_, executor_.policy().model().spec(), index),
                      task_.prompts(wanted)};
  request.sampling.first_prompt = attempt * std::ssize(request.prompts);
  if (task_.places) request.sampling.places = task_.places(index);
  if (task_.plays_episodes()) return play(index, std::move(request));

  // No other thread's update may come between the sampling and check_one_group().
  std::unique_lock<std::recursive_mutex> same_version;
  if (schedule_.max_lag > 0) same_version = executor_.policy().lock();
  std::future<SampledGroups> rollout = executor_.sample(std::move(request));
  const bool sampled = is_ready(rollout, 0);
  auto checked =
      std::async(std::launch::deferred, [this, index, rollout = std::move(rollout)]() mutable {
        Batch batch{index, rollout.get()};
        check_one_group(batch);
        return batch;
      });
  if (sampled) checked.wait();
  return checked;
}

std::future<Batch> RolloutPipeline::play(int64_t index, rpc::Sample request) {
  const auto cancelled = [this] { return abandoning_ || stop_.requested(); };
  auto episodes = task_.agent
                      ? executor_.play(std::move(request), task_.agent(index), cancelled)
                      : executor_.play(std::move(request), task_.environment(index), cancelled);
  auto played =
      std::async(std::launch::async, [this, index, episodes = std::move(episodes)]() mutable {
        const StandardFloatMode mode;
        try {
          Batch batch{index, episodes.get()};
          if (task_.agent && !task_.replays) check_agent_asked(batch);
          if (!task_.replays) batch.rewards = reward(batch);
          return batch;
        } catch (...) {
          stop_.throw_if_requested();  // a call that was cancelled for the stop is no failure
          throw;
        }
      });
  return std::async(std::launch::deferred, [this, played = std::move(played)]() mutable {
    Batch batch = played.get();
    const auto same_version = executor_.policy().lock();
    // Once someone else's update has come, the batch can no longer be checked.
    if (schedule_.max_lag > 0 && batch.rollout.policy_version != executor_.policy().version())
      throw StaleBatch();
    check_one_group(batch);
    return batch;
  });
}

// Here, and not at the update, so that the batch is not saved and a resume plays it again.
void RolloutPipeline::check_agent_asked(const Batch& batch) const {
  for (int64_t slice = 0; slice < schedule_.slices; ++slice) {
    const Range groups = schedule_.groups_of(slice);
    if (count_sampled_tokens(std::span(batch.rollout.groups).subspan(groups.begin, groups.size())) >
        0) {
      continue;
    }
    fail<RunError>(
        "no episode of step {} got a reply from its base_url, so there is nothing to learn from",
        schedule_.first_step_of(batch.index) + slice + 1);
  }
}

// No update has followed the start of these episodes, so a resume plays them again.
void RolloutPipeline::abandon_episodes() {
  if (!task_.plays_episodes()) return;
  abandoning_ = true;
  sampling_ = {};  // waits for their thread
  abandoning_ = false;
}

// Absent if someone else's update came between two tries.
std::optional<Batch> RolloutPipeline::refill(Batch first) {
  const int64_t index = first.index;
  const int64_t version = first.rollout.policy_version;
  DynamicSampling tries(options_, schedule_.first_step_of(index));
  for (auto batch = std::make_shared<Batch>(std::move(first));
       batch->rollout.policy_version == version;) {
    InFlight flight{batch};
    if (!batch->rewards) flight.rewards = submit_rewards(batch);
    await(flight);
    tries.add(std::move(*batch));
    if (tries.done()) return tries.take();
    batch = std::make_shared<Batch>(sample(index, tries.tries(), tries.drawn()).get());
  }
  return std::nullopt;
}

// An off-policy update cannot check its batch, since the learner has moved on. So wherever that
// may happen, one group is scored at once, under the batch's own version.
void RolloutPipeline::check_one_group(Batch& batch) {
  if (schedule_.max_lag == 0 || batch.rollout.groups.empty()) return;
  const std::vector<TrajectoryGroup>& groups = batch.rollout.groups;
  int64_t group = batch.index % std::ssize(groups);
  // An agent may have asked for nothing in a group.
  for (size_t i = 0; i < groups.size() && count_sampled_tokens({&groups[group], 1}) == 0; ++i) {
    group = (group + 1) % std::ssize(groups);
  }
  const rpc::Score request{token_filter(options_, executor_.policy().model().spec()),
                           LearnerGroups({&groups[group], 1}).groups};
  batch.drift =
      check_logprobs(request.groups, executor_.score(request), batch.rollout.policy_version);
  batch.checked_groups.insert(group);
}

void RolloutPipeline::finish_sampling() {
  if (!sampling_.valid()) return;
  std::optional<Batch> batch = refills() ? refill(sampling_.get()) : sampling_.get();
  if (!batch || !cache_.accept(batch->rollout)) return;
  in_flight_[sampling_index_] = {std::make_shared<Batch>(std::move(*batch)), {}};
  start_rewards();
}

Scores RolloutPipeline::reward(const Batch& batch) const {
  Scores scores = task_.reward(batch.rollout, schedule_.first_step_of(batch.index));
  check_scores(scores, batch.rollout.groups.size() * options_.num_generations, options_);
  return scores;
}

std::shared_future<Scores> RolloutPipeline::submit_rewards(const std::shared_ptr<Batch>& batch) {
  return worker_.submit([this, batch] { return reward(*batch); });
}

void RolloutPipeline::start_rewards() {
  for (auto& [index, flight] : in_flight_) {
    if (flight.batch->rewards || flight.rewards.valid() ||
        schedule_.first_step_of(index) >= total_steps_)
      continue;
    flight.rewards = submit_rewards(flight.batch);
  }
}

void RolloutPipeline::await(InFlight& flight) {
  if (flight.batch->rewards || !flight.rewards.valid()) return;
  // A stop may be asked for by a signal handler, which can only set a flag.
  while (!is_ready(flight.rewards, 10)) stop_.throw_if_requested();
  try {
    flight.batch->rewards = flight.rewards.get();
  } catch (...) {
    stop_.throw_if_requested();  // a reward that was cancelled for the stop is no failure
    throw;
  }
}

std::shared_ptr<Batch> RolloutPipeline::batch_for(int64_t step) {
  const int64_t index = schedule_.batch_of(step);
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    finish_sampling();
    start_rewards();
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
    if (!cache_.insert(batch)) continue;
    if (task_.hooks.select_prompts.call)
      history_.record(*batch, schedule_.first_step_of(index), options_);
    return batch;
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
  for (auto& [index, flight] : in_flight_) flight.batch->forget_rewards();
}

void RolloutPipeline::reward_again(const std::shared_ptr<Batch>& batch) {
  cache_.reset(cache_.dropped());
  if (task_.plays_episodes()) return;
  batch->forget_rewards();
  in_flight_[batch->index] = {batch, {}};
}

void RolloutPipeline::write_batches(const Path& path, int64_t step) {
  abandon_episodes();
  // A run that is leaving waits for no more tries. No update has followed, so a resume repeats
  // them.
  if (refills() && sampling_.valid()) sampling_.get();
  finish_sampling();
  StagedFile staged(path);
  const auto write = [&](const Batch& batch) { staged.file().write(json_line(batch) + "\n"); };
  if (const auto held = cache_.peek(); held && held->index >= schedule_.batch_of(step)) {
    write(*held);
  }
  for (auto& [index, flight] : in_flight_) {
    try {
      if (flight.rewards.valid() && is_ready(flight.rewards, 0)) await(flight);
    } catch (...) {  // NOLINT(bugprone-empty-catch): stored without rewards, which are asked for
                     // after a resume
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
