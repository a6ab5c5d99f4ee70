#include "learn/learner.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/progress.h"
#include "learn/forward_backward.h"

namespace zerodrift {
namespace {

// Neighbours among the groups that `chosen` picks share a pack until it has `least_rows`. The cut
// decides the order of the gradient's sums, so it must not depend on any limit.
std::vector<Pack> cut_packs(std::span<const TrajectoryGroup> groups,
                            const std::function<bool(int32_t)>& chosen, bool runs_last_token,
                            int64_t least_rows) {
  std::vector<Pack> packs;
  int64_t rows = least_rows;
  for (int32_t g = 0; g < std::ssize(groups); ++g) {
    if (!chosen(g)) continue;
    if (rows >= least_rows) {
      packs.emplace_back();
      rows = 0;
    }
    packs.back().push_back(g);
    rows += MicroBatch::rows_of(groups[g], runs_last_token);
  }
  return packs;
}

// Appends plans like `kind` for the packs, merging neighbours that fit.
void merge_packs(std::span<const TrajectoryGroup> groups, std::span<const Pack> packs,
                 const MicroBatchPlan& kind, const WorkLimits& limits,
                 std::vector<MicroBatchPlan>& plans) {
  const size_t first = plans.size();
  int64_t rows = 0;
  for (const Pack& pack : packs) {
    int64_t own = 0;
    for (const int32_t g : pack) own += MicroBatch::rows_of(groups[g], kind.runs_last_token);
    rows += own;
    if (plans.size() == first || rows > limits.chunk_rows ||
        std::ssize(plans.back().packs) == limits.merged_packs) {
      plans.push_back(kind);
      rows = own;
    }
    plans.back().packs.push_back(pack);
  }
}

int64_t count_groups(std::span<const MicroBatchPlan> plans) {
  int64_t count = 0;
  for (const MicroBatchPlan& plan : plans) {
    for (const Pack& pack : plan.packs) count += std::ssize(pack);
  }
  return count;
}

// Makes a place for the score of each token of the plan's groups.
void reserve_scores(const MicroBatchPlan& plan, std::span<const TrajectoryGroup> groups,
                    std::vector<GroupScores>& into) {
  for (const Pack& pack : plan.packs) {
    for (const int32_t g : pack) {
      for (const Trajectory& one : groups[g].trajectories) into[g].emplace_back(one.tokens.size());
    }
  }
}

// Files the scores of a micro-batch's targets in those places.
void scatter(std::span<const TokenScore> scores, const MicroBatch& batch,
             std::vector<GroupScores>& into) {
  for (size_t i = 0; i < scores.size(); ++i) {
    const auto [group, trajectory, token] = batch.places[i];
    into[group][trajectory][token] = scores[i];
  }
}

// `known` holds the micro-batch's scores if the loss needs them beforehand.
ForwardBackward::TargetGradient target_gradient(const Loss& loss, const MicroBatch& batch,
                                                const std::vector<GroupScores>& known) {
  std::map<std::pair<int32_t, int32_t>, Loss::TokenGradient> by_trajectory;
  for (const auto [group, trajectory, token] : batch.places) {
    Loss::TokenGradient& gradient = by_trajectory[{group, trajectory}];
    if (gradient) continue;
    gradient = loss.gradient(
        group, trajectory,
        loss.needs_whole_trajectories() ? known[group][trajectory] : std::span<const TokenScore>());
  }
  return [&batch, all = std::move(by_trajectory)](int64_t target, const TokenScore& score) {
    const auto [group, trajectory, token] = batch.places[target];
    return all.at({group, trajectory})(token, score);
  };
}

void measure_routers(const RouterTotals& routers, Metrics& metrics) {
  metrics.set("router/entropy", static_cast<double>(routers.entropy) / RouterTotals::kUnit /
                                    static_cast<double>(routers.decisions));
  for (const std::vector<int64_t>& load : routers.load) {
    if (load.empty()) continue;
    const auto experts = static_cast<double>(load.size());
    const double mean = static_cast<double>(std::reduce(load.begin(), load.end())) / experts;
    metrics.declare("router/load_imbalance", Fold::kMean)
        .add(static_cast<double>(*std::max_element(load.begin(), load.end())) / mean);
    metrics.declare("router/dead_experts", Fold::kMean)
        .add(static_cast<double>(std::count(load.begin(), load.end(), 0)) / experts);
  }
}

}  // namespace

void WorkCounts::add(const WorkCounts& more) {
  micro_batches += more.micro_batches;
  chunks += more.chunks;
  head_chunks += more.head_chunks;
  splits_in_prompts += more.splits_in_prompts;
  splits_in_completions += more.splits_in_completions;
  recomputed_layers += more.recomputed_layers;
}

void LearnerOutput::merge(LearnerOutput other) {
  scores.resize(other.scores.size());
  for (size_t g = 0; g < scores.size(); ++g) {
    if (!other.scores[g].empty()) scores[g] = std::move(other.scores[g]);
  }
  routers.merge(other.routers);
  work.add(other.work);
}

std::vector<MicroBatchPlan> plan_scoring(std::span<const TrajectoryGroup> groups,
                                         const WorkLimits& limits, int64_t pack_tokens) {
  std::vector<MicroBatchPlan> plans;
  merge_packs(
      groups,
      cut_packs(groups, [](int32_t) { return true; }, false, pack_tokens), {}, limits, plans);
  return plans;
}

std::vector<MicroBatchPlan> plan_update(std::span<const TrajectoryGroup> groups, const Loss& loss,
                                        const ModelSpec& spec, const WorkLimits& limits,
                                        int64_t pack_tokens) {
  // The balance loss counts every token of a sequence, the last one too.
  const bool balanced = loss.balance_coefficient() != 0 && spec.experts() > 0;
  std::vector<MicroBatchPlan> plans;
  for (const bool backward : {true, false}) {
    const auto chosen = [&](int32_t group) { return loss.has_gradient(group) == backward; };
    const std::vector<Pack> packs = cut_packs(groups, chosen, balanced, pack_tokens);
    if (packs.empty()) continue;
    // With a balance loss every group has a gradient, so these packs are all the update's.
    const double weight = loss.balance_coefficient() / static_cast<double>(packs.size());
    merge_packs(groups, packs, {{}, backward, balanced, weight}, limits, plans);
  }
  return plans;
}

LearnerOutput score(const Runtime& runtime, const Filter& filter,
                    std::span<const TrajectoryGroup> groups,
                    std::span<const MicroBatchPlan> plans) {
  LearnerOutput output{std::vector<GroupScores>(groups.size())};
  Activity activity("scoring", count_groups(plans), "groups");
  for (const MicroBatchPlan& plan : plans) {
    const MicroBatch batch(groups, plan, runtime.limits);
    reserve_scores(plan, groups, output.scores);
    scatter(ForwardBackward(runtime, batch, nullptr, nullptr).score(filter), batch, output.scores);
    activity.advance(count_groups({&plan, 1}));
  }
  return output;
}

LearnerOutput forward_backward(const Runtime& runtime, const Loss& loss,
                               std::span<const TrajectoryGroup> groups,
                               std::span<const MicroBatchPlan> plans, Gradients& gradients) {
  LearnerOutput output{std::vector<GroupScores>(groups.size())};
  Activity activity("learning", count_groups(plans), "groups");
  for (const MicroBatchPlan& plan : plans) {
    const MicroBatch batch(groups, plan, runtime.limits);
    RouterLog routers(runtime.model.spec(), batch, plan.balance_weight);
    reserve_scores(plan, groups, output.scores);
    ForwardBackward run(runtime, batch, plan.backward ? &gradients : nullptr, &routers);
    if (!plan.backward || loss.needs_whole_trajectories()) {
      scatter(run.score(loss.filter()), batch, output.scores);
    }
    if (plan.backward) {
      scatter(run.backward(loss.filter(), target_gradient(loss, batch, output.scores)), batch,
              output.scores);
    }
    output.routers.merge(routers.totals());
    output.work.add({1, std::ssize(batch.chunks), std::ssize(batch.head_chunks),
                     batch.splits_in_prompts, batch.splits_in_completions,
                     run.recomputed_layers()});
    activity.advance(count_groups({&plan, 1}));
  }
  gradients.finish();
  return output;
}

BackwardResult measure_update(const Loss& loss, int64_t version, LearnerOutput output) {
  BackwardResult result{std::move(output), version, loss.trained_tokens()};
  loss.measure(result.scores, result.metrics);
  if (result.routers.decisions == 0) return result;
  measure_routers(result.routers, result.metrics);
  if (loss.balance_coefficient() == 0) return result;
  const double balance = static_cast<double>(result.routers.balance_loss) /
                         RouterTotals::kFineUnit / static_cast<double>(result.routers.packs);
  result.metrics.set("aux_loss", balance);
  result.metrics.declare("loss", Fold::kSum).add(loss.balance_coefficient() * balance);
  return result;
}

}  // namespace zerodrift
