#include "sources/rollouts/dynamic_sampling.h"

#include <algorithm>
#include <numeric>

namespace zerodrift {
namespace {

template <class T>
void append_part(const std::vector<T>& all, Range part, std::vector<T>& to) {
  to.insert(to.end(), all.begin() + part.begin, all.begin() + part.end);
}

// Each figure's mean over the tries that report it.
std::map<std::string, double> mean_metrics(std::span<const Batch> tries) {
  Metrics means;
  for (const Batch& one : tries) {
    for (const auto& [name, value] : one.rewards.value().metrics)
      means.declare(name, Fold::kMean).add(value);
  }
  return means.values();
}

}  // namespace

bool is_informative(const ScoredGroup& group) { return Spread(group.rewards).deviation > 0; }

void DynamicSampling::add(Batch attempt) {
  const std::vector<Reward>& rewards = attempt.rewards.value().rewards;
  if (!tries_.empty() && !std::ranges::equal(rewards, tries_[0].rewards.value().rewards, {},
                                             &Reward::name, &Reward::name)) {
    fail<RunError>("the reward callback named other rewards in a later try at the same batch");
  }
  for (ScoredGroup& group : scored_groups(attempt, step_, options_))
    drawn_.push_back(std::move(group));
  tries_.push_back(std::move(attempt));
}

bool DynamicSampling::done() const {
  return tries() == options_.dynamic_sampling_tries ||
         std::ranges::count_if(drawn_, is_informative) >= std::ssize(tries_[0].rollout.groups);
}

Batch DynamicSampling::take() {
  const Batch& first = tries_[0];
  const int64_t size = std::ssize(first.rollout.groups);
  std::vector<int64_t> places(drawn_.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_partition(places,
                                [&](int64_t place) { return is_informative(drawn_[place]); });
  std::sort(places.begin() + size, places.end());
  Refill refill{tries(), {places.begin(), places.begin() + size}};
  for (const int64_t place : std::span(places).subspan(size))
    refill.discarded.push_back(drawn_[place]);
  std::ranges::sort(refill.places);

  Batch batch{.index = first.index,
              .rollout = {first.rollout.policy_version, first.rollout.weights_digest},
              .drift = first.drift};
  Scores scores{.metrics = mean_metrics(tries_)};
  for (const Reward& reward : first.rewards.value().rewards)
    scores.rewards.push_back({reward.name});
  for (const int64_t place : refill.places) {
    Batch& source = tries_[place / size];
    const int64_t g = place % size;
    if (source.checked_groups.contains(g))
      batch.checked_groups.insert(std::ssize(batch.rollout.groups));
    batch.rollout.groups.push_back(std::move(source.rollout.groups[g]));
    const Range own = Range{0, options_.num_generations}.shifted(g * options_.num_generations);
    const Scores& given = source.rewards.value();
    for (size_t f = 0; f < given.rewards.size(); ++f)
      append_part(given.rewards[f].values, own, scores.rewards[f].values);
    if (!given.notes.empty()) append_part(given.notes, own, scores.notes);
    scores.notes.resize(scores.rewards[0].values.size(), "{}");
  }
  batch.rewards = std::move(scores);
  batch.refill = std::move(refill);
  return batch;
}

}  // namespace zerodrift
