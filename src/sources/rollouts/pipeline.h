#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "executor/executor.h"
#include "sources/rollouts/cache.h"
#include "sources/rollouts/history.h"
#include "sources/rollouts/reward_worker.h"

namespace zerodrift {

// Which update uses which rollouts. Steps here count the updates made so far.
struct RolloutSchedule {
  // Throws InputError if the options do not fit together.
  explicit RolloutSchedule(const Options& options);

  int64_t batch_of(int64_t step) const { return step / interval; }
  int64_t first_step_of(int64_t batch) const { return batch * interval; }
  Range groups_of(int64_t step) const {
    return Range{0, groups_per_step}.shifted(step % interval % slices * groups_per_step);
  }

  int64_t groups_per_step;
  int64_t slices;
  int64_t interval;
  int64_t ahead;
  int64_t max_lag;
};

struct PromptRequest {
  int64_t batch = 0;
  int64_t attempt = 0;               // above 0 only under dynamic sampling
  std::vector<ScoredGroup> history;  // kept only for select_prompts
};

// What the policy is asked, and how its answers are judged.
struct RolloutTask {
  std::function<std::vector<TrajectoryGroup>(const PromptRequest&)> prompts;
  std::function<Scores(const SampledGroups&, int64_t step)> reward;
  Hooks hooks;
  // Set in a replay, whose prompts are only those that dynamic sampling kept: see Refill::places.
  std::function<std::vector<int64_t>(int64_t batch)> places;
  std::function<std::shared_ptr<Environment>(int64_t batch)> environment;  // set for episodes
  std::function<std::shared_ptr<Agent>(int64_t batch)> agent;              // or else this
  bool replays = false;  // so episodes can be rewarded at any time, like other completions

  bool plays_episodes() const { return environment || agent; }
};

// Samples, checks and rewards batches on a fixed schedule: batch n is sampled by the version that
// is live at the first update on batch n - ahead. Separate sampler ranks work during that update; a
// process that does both gives all its threads to each in turn. Rewards run beside both.
//
// Under dynamic sampling, all the tries at a batch are sampled and rewarded before that update is
// committed, so that they come from one version. So are episodes, whose rewards need their
// environments as they ended; they are played on a thread of their own, beside the update.
class RolloutPipeline {
 public:
  // Batches that no step before `total_steps` uses are sampled, in case the run is extended, but
  // not rewarded.
  RolloutPipeline(Executor& executor, const Options& options, RolloutTask task, int64_t total_steps,
                  const StopFlag& stop);
  ~RolloutPipeline() { abandon_episodes(); }
  RolloutPipeline(const RolloutPipeline&) = delete;
  RolloutPipeline& operator=(const RolloutPipeline&) = delete;

  const RolloutSchedule& schedule() const { return schedule_; }
  const Hooks& hooks() const { return task_.hooks; }
  RolloutCache& cache() { return cache_; }
  RewardHistory& history() { return history_; }

  // The rewarded, fresh batch for this step. Stale ones are sampled again, a few times at most.
  std::shared_ptr<Batch> batch_for(int64_t step);

  // Takes in a batch that other ranks are sampling, before their version changes.
  void finish_sampling();
  void await_rewards();
  // Gives up the episodes that are being played, and returns when their samplers are free.
  void abandon_episodes();
  // Takes the cached batch back, to be rewarded anew before it is used. Episodes are played anew.
  void reward_again(const std::shared_ptr<Batch>& batch);
  // A line for each batch that this step or a later one will use. Unfinished rewards are left out.
  void write_batches(const Path& path, int64_t step);
  void read_batches(const Path& path);
  // Has the restored batches rewarded anew.
  void forget_rewards();

 private:
  struct InFlight {
    std::shared_ptr<Batch> batch;
    std::shared_future<Scores> rewards;
  };

  bool refills() const { return options_.dynamic_sampling && !task_.places; }
  void generate(int64_t index);
  std::future<Batch> sample(int64_t index, int64_t attempt, std::span<const ScoredGroup> drawn);
  std::future<Batch> play(int64_t index, rpc::Sample request);
  void check_agent_asked(const Batch& batch) const;
  std::optional<Batch> refill(Batch first);
  Scores reward(const Batch& batch) const;
  std::shared_future<Scores> submit_rewards(const std::shared_ptr<Batch>& batch);
  void check_one_group(Batch& batch);
  void start_rewards();
  void await(InFlight& flight);

  Executor& executor_;
  const Options& options_;
  RolloutTask task_;
  RolloutSchedule schedule_;
  int64_t total_steps_;
  const StopFlag& stop_;
  RolloutCache cache_;
  RewardHistory history_;
  int64_t sampling_index_ = 0;
  std::future<Batch> sampling_;
  std::atomic<bool> abandoning_ = false;
  std::map<int64_t, InFlight> in_flight_;
  RewardWorker worker_;  // last, so that its call ends before anything that it uses does
};

}  // namespace zerodrift
