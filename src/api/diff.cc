// diff: where the logs of two runs part.
#include <algorithm>

#include "api/inspect.h"
#include "api/parting.h"
#include "learn/losses/supervised.h"
#include "model/adapter_config.h"
#include "model/adapter_files.h"
#include "sources/rollouts/pipeline.h"
#include "train/logs.h"
#include "train/run_folder.h"
#include "train/run_record.h"

namespace zerodrift {
namespace {

struct LoggedRun {
  explicit LoggedRun(const Path& folder)
      : record(RunRecord::read(folder)),
        digests(read_digests(folder)),
        rollouts(folder),
        examples(folder),
        schedule(record.options) {}

  bool opens_batch(int64_t step) const {
    return schedule.first_step_of(schedule.batch_of(step)) == step;
  }
  bool is_parent_of(const LoggedRun& other) const {
    const std::optional<Parent>& parent = other.record.parent;
    return parent && digests.contains(parent->step) &&
           digests.at(parent->step) == parent->weights_digest;
  }

  RunRecord record;
  StepDigests digests;
  RolloutLogReader rollouts;
  ExampleLogReader examples;
  RolloutSchedule schedule;
};

std::optional<Parting> compare_batches(const LoggedBatch& first, const LoggedBatch& second) {
  if (auto parting = compare_groups(first.groups, second.groups)) return parting;
  const auto [a, b] =
      std::mismatch(first.rewards.begin(), first.rewards.end(), second.rewards.begin());
  if (a == first.rewards.end()) {
    const std::vector<Reward>& ours = first.by_function.rewards;
    const std::vector<Reward>& theirs = second.by_function.rewards;
    if (ours.empty() || theirs.empty() ||
        std::ranges::equal(ours, theirs, {}, &Reward::values, &Reward::values)) {
      return std::nullopt;
    }
    return Parting{"rewards", "the reward functions differ, though their sums agree"};
  }
  return Parting{"rewards", fmt::format("completion {} of the batch has rewards {} and {}",
                                        a - first.rewards.begin(), json_line(json_or_null(*a)),
                                        json_line(json_or_null(*b)))};
}

// As with prompts, the number of the row does not matter.
bool same_example(const TrajectoryGroup& a, const TrajectoryGroup& b) {
  return a.prompt == b.prompt && a.trajectories == b.trajectories;
}

TensorFiles weights_in(const Path& folder) {
  return {folder, holds_adapter(folder) ? kAdapterWeights : "model"};
}

void add_differing_tensors(const Path& first, const Path& second, Json& result) {
  const auto theirs = list_checkpoints(second);
  for (const auto& [step, folder] : list_checkpoints(first)) {
    if (step < result["step"] || !theirs.contains(step)) continue;
    result["checkpoint_step"] = step;
    const TensorFiles a = weights_in(folder);
    const TensorFiles b = weights_in(theirs.at(step));
    for (const auto& [name, entry] : a.entries()) {
      if (!same_tensor(a, name, b, name)) result["tensors"].push_back(name);
    }
    return;
  }
}

std::optional<Parting> compare_origins(const LoggedRun& first, const LoggedRun& second) {
  if (first.record.first_digest() == second.record.first_digest()) return std::nullopt;
  const auto forked = [](const LoggedRun& fork, const char* own, const char* other) {
    return Parting{"fork", fmt::format("the {} run is a fork of the {} at its step {}", own, other,
                                       fork.record.parent.value().step)};
  };
  if (first.is_parent_of(second)) return forked(second, "second", "first");
  if (second.is_parent_of(first)) return forked(first, "first", "second");
  return Parting{"weights", "the runs began from different weights"};
}

// Of the update that follows `step` others.
std::optional<Parting> compare_step(const LoggedRun& first, const LoggedRun& second, int64_t step) {
  const bool supervised =
      is_supervised(first.record.options) || is_supervised(second.record.options);
  if (supervised) {
    if (!std::ranges::equal(first.examples.batch(step), second.examples.batch(step),
                            same_example)) {
      return Parting{"examples", "the steps trained on different examples"};
    }
  } else if (first.opens_batch(step) || second.opens_batch(step)) {
    if (auto parting = compare_batches(first.rollouts.batch(first.schedule.batch_of(step)),
                                       second.rollouts.batch(second.schedule.batch_of(step))))
      return parting;
  }
  if (first.digests.at(step + 1) == second.digests.at(step + 1)) return std::nullopt;
  return Parting{"weights", fmt::format("the same {} led to different weights",
                                        supervised ? "examples" : "rollouts and rewards")};
}

}  // namespace

Json diff_runs(const Path& first, const Path& second) {
  const LoggedRun ours(first);
  const LoggedRun theirs(second);
  std::optional<Parting> parting = compare_origins(ours, theirs);
  int64_t step = 0;
  while (!parting && ours.digests.contains(step + 1) && theirs.digests.contains(step + 1)) {
    parting = compare_step(ours, theirs, step++);
  }
  Json result = {{"steps_compared", step},
                 {"step", nullptr},
                 {"what", nullptr},
                 {"detail", "the runs agree"},
                 {"checkpoint_step", nullptr},
                 {"tensors", Json::array()},
                 {"options", differing_settings(ours.record, theirs.record)}};
  if (!parting) return result;
  result.update({{"step", step}, {"what", parting->what}, {"detail", parting->detail}});
  // A fork's steps are not its parent's, so checkpoints of one number have nothing to do with each
  // other.
  if (parting->what != "fork") add_differing_tensors(first, second, result);
  return result;
}

}  // namespace zerodrift
