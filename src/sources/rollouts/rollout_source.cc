#include "sources/rollouts/rollout_source.h"

#include <utility>

#include "learn/losses/policy_gradient.h"
#include "sources/rollouts/batch_metrics.h"
#include "sources/rollouts/rollout_log.h"
#include "sources/rollouts/user_hooks.h"

namespace zerodrift {
namespace {

constexpr const char* kBatchesFile = "batches.jsonl";
constexpr const char* kHistoryFile = "history.jsonl";

ByToken<float> logprobs_in(std::span<const GroupScores> scores, float TokenScore::* which) {
  ByToken<float> all;
  for (const GroupScores& group : scores) {
    all.emplace_back();
    for (const std::vector<TokenScore>& trajectory : group) {
      std::vector<float>& logprobs = all.back().emplace_back();
      for (const TokenScore& token : trajectory) logprobs.push_back(token.*which);
    }
  }
  return all;
}

// The groups `part` of the batch. A later trajectory of an episode has the episode's advantage.
TrainingBatch training_batch(const GradedBatch& graded, Range part) {
  LearnerGroups learned(std::span(graded.batch->rollout.groups).subspan(part.begin, part.size()));
  TrainingBatch batch{.groups = std::move(learned.groups)};
  const bool by_token = !graded.token_advantages.empty();
  for (size_t g = 0; g < batch.groups.size(); ++g) {
    batch.advantages.emplace_back();
    if (by_token) batch.token_advantages.emplace_back();
    for (size_t c = 0; c < learned.origins[g].size(); ++c) {
      const auto [group, completion, is_later] = learned.origins[g][c];
      const double advantage = graded.advantages[part.begin + group][completion];
      batch.advantages[g].push_back(advantage);
      if (!by_token) continue;
      batch.token_advantages[g].push_back(
          is_later ? std::vector(batch.groups[g].trajectories[c].size(), advantage)
                   : graded.token_advantages[part.begin + group][completion]);
    }
  }
  return batch;
}

// As in TRL: each completion's prompt and its sampled tokens, but not what was fed.
int64_t tokens_seen_in(std::span<const TrajectoryGroup> groups) {
  int64_t tokens = count_sampled_tokens(groups);
  for (const TrajectoryGroup& group : groups) {
    for (const Trajectory& one : group.trajectories) {
      tokens += std::ssize(group.prompt) + std::ssize(one.own_prompt);
      for (const Trajectory& later : one.later) tokens += std::ssize(later.own_prompt);
    }
  }
  return tokens;
}

const char* step_notice(const BackwardResult& result, const Batch& batch) {
  if (result.trained_tokens == 0) {
    return "A step learned nothing: every completion reached max_completion_length, and "
           "mask_truncated_completions leaves those out.";
  }
  if (result.metrics.at("frac_reward_zero_std") == 1 && result.metrics.at("grad_norm") == 0) {
    return "A step learned nothing: within each group, every completion got the same reward.";
  }
  if (batch.refill && result.metrics.at("frac_reward_zero_std") > 0) {
    return "A batch used up dynamic_sampling_tries, and was filled with groups whose rewards are "
           "all equal.";
  }
  return "";
}

}  // namespace

RolloutSource::RolloutSource(Executor& executor, const Options& options, RolloutTask task,
                             int64_t total_steps, const StopFlag& stop)
    : executor_(executor),
      options_(options),
      pipeline_(executor, options, std::move(task), total_steps, stop) {
  if (options.use_adaptive_entropy) adaptive_entropy_.emplace(options);
}

std::span<const TrajectoryGroup> RolloutSource::current_groups() const {
  return std::span(current().batch->rollout.groups).subspan(groups_.begin, groups_.size());
}

TrainingBatch RolloutSource::next(int64_t step) {
  current_.reset();
  const RolloutSchedule& schedule = pipeline_.schedule();
  const std::shared_ptr<Batch> whole = pipeline_.batch_for(step);
  if (pipeline_.hooks().advantage_func.call && whole->advantages.empty()) {
    whole->advantages =
        ask_advantages(pipeline_.hooks(), *whole, schedule.first_step_of(whole->index), options_);
  }
  const GradedBatch& graded = current_.emplace(whole, options_);
  groups_ = schedule.groups_of(step);
  TrainingBatch batch = training_batch(graded, groups_);
  const Filter filter = token_filter(options_, executor_.policy().model().spec());
  if (options_.beta != 0) add_reference_logprobs(step, filter, batch);
  if (options_.top_entropy_quantile < 1) {
    // The update's own forward pass finds the same entropies, bit for bit.
    batch.entropy_cut =
        top_entropy_cut(options_, batch.groups, executor_.score({filter, batch.groups}));
  }
  if (adaptive_entropy_) batch.entropy_coef = adaptive_entropy_->applied();
  if (pipeline_.hooks().loss_func.call) add_user_loss(step, filter, batch);
  return batch;
}

// On-policy, the sampler's log-probs are the learner's, as check() goes on to confirm.
void RolloutSource::add_user_loss(int64_t step, const Filter& filter, TrainingBatch& batch) {
  user_loss_version_ = executor_.policy().version();
  ByToken<float> logprobs;
  if (user_loss_version_ == current().batch->rollout.policy_version) {
    for (const TrajectoryGroup& group : batch.groups) {
      logprobs.emplace_back();
      for (const Trajectory& one : group.trajectories) logprobs.back().push_back(one.logprobs);
    }
  } else {
    logprobs = logprobs_in(executor_.score({filter, batch.groups}), &TokenScore::logprob);
  }
  batch.user_loss = user_loss_ = ask_loss(pipeline_.hooks(), batch, logprobs, step, options_);
}

// The reference moves when the step after a period needs it, and only once if that begins again.
void RolloutSource::add_reference_logprobs(int64_t step, const Filter& filter,
                                           TrainingBatch& batch) {
  if (options_.sync_ref_model && reference_syncs_ < step / options_.ref_model_sync_steps) {
    executor_.sync_reference();
    ++reference_syncs_;
  }
  const rpc::Score request{.filter = {filter.vocabulary, filter.temperature},
                           .groups = batch.groups,
                           .under_reference = true};
  batch.reference_logprobs = logprobs_in(executor_.score(request), &TokenScore::full_logprob);
}

void RolloutSource::check(const BackwardResult& result) {
  if (user_loss_version_.value_or(result.version) != result.version) throw StaleBatch();
  Batch& batch = *current().batch;
  if (batch.rollout.policy_version == result.version) {
    try {
      batch.drift =
          check_logprobs(LearnerGroups(current_groups()).groups, result.scores, result.version);
      check_ratios(result, options_);
    } catch (const DriftError&) {
      // Drop the batch: if it were checkpointed, every resume would fail the same check.
      pipeline_.cache().reset(pipeline_.cache().dropped());
      throw;
    }
    for (int64_t g = groups_.begin; g < groups_.end; ++g) batch.checked_groups.insert(g);
  }
  pipeline_.finish_sampling();
}

void RolloutSource::confirm() {
  if (!pipeline_.cache().reuse(current().batch->index)) throw StaleBatch();
}

// A huge reward may be the cause. If it were checkpointed, every resume would overflow again.
void RolloutSource::refused() {
  if (!current().batch->recorded) pipeline_.reward_again(current().batch);
}

BatchReport RolloutSource::finish(BackwardResult& result) {
  Batch& batch = *current().batch;
  first_use_ = !std::exchange(batch.recorded, true);
  if (first_use_) tokens_seen_ += tokens_seen_in(batch.rollout.groups);
  Metrics& metrics = result.metrics;
  measure_batch(current(), groups_, metrics);
  if (adaptive_entropy_) adaptive_entropy_->observe(metrics);
  metrics.set("num_tokens", static_cast<double>(tokens_seen_));
  metrics.set("policy_lag", static_cast<double>(result.version - batch.rollout.policy_version));
  metrics.set("rollouts_dropped", static_cast<double>(pipeline_.cache().dropped()));
  return {.tokens = static_cast<double>(count_sampled_tokens(batch.rollout.groups)) /
                    static_cast<double>(pipeline_.schedule().slices),
          .rollout_version = batch.rollout.policy_version,
          .user_metrics = batch.rewards.value().metrics,
          .notice = step_notice(result, batch)};
}

void RolloutSource::write_log(const Path& run_folder, int64_t step) const {
  if (first_use_) append_rollouts(run_folder, current(), step, groups_);
  if (user_loss_version_) append_loss(run_folder, user_loss_, step);
}

void RolloutSource::save(const Path& checkpoint, int64_t steps, Json& counters) {
  pipeline_.write_batches(checkpoint / kBatchesFile, steps);
  pipeline_.history().write(checkpoint / kHistoryFile);
  counters["tokens_seen"] = tokens_seen_;
  counters["rollouts_dropped"] = pipeline_.cache().dropped();
  if (adaptive_entropy_) counters["adaptive_entropy"] = adaptive_entropy_->state();
  if (options_.sync_ref_model) counters["reference_syncs"] = reference_syncs_;
}

void RolloutSource::load(const Path& checkpoint, const Json& counters) {
  pipeline_.cache().reset(counters.at("rollouts_dropped"));
  pipeline_.read_batches(checkpoint / kBatchesFile);
  pipeline_.history().read(checkpoint / kHistoryFile);
  tokens_seen_ = counters.at("tokens_seen");
  if (adaptive_entropy_) adaptive_entropy_->restore(counters.at("adaptive_entropy"));
  if (options_.sync_ref_model) reference_syncs_ = counters.at("reference_syncs");
}

}  // namespace zerodrift
