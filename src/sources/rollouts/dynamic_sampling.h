#pragma once

#include "sources/rollouts/batch.h"

namespace zerodrift {

// Gathers the tries at one batch, until they hold a batch of groups whose rewards differ.
class DynamicSampling {
 public:
  // `step` is that of ScoredGroup. The options must outlive it.
  DynamicSampling(const Options& options, int64_t step) : options_(options), step_(step) {}

  // Takes a whole batch of groups, with their rewards.
  void add(Batch attempt);
  int64_t tries() const { return std::ssize(tries_); }
  // There are enough such groups, or no tries are left.
  bool done() const;
  // Every group so far, in the order that they were drawn.
  const std::vector<ScoredGroup>& drawn() const { return drawn_; }

  // The first of those groups, and if they are too few, the first of the others.
  Batch take();

 private:
  const Options& options_;
  int64_t step_;
  std::vector<Batch> tries_;
  std::vector<ScoredGroup> drawn_;
};

// Whether the group's rewards are not all equal, so that it has something to teach.
bool is_informative(const ScoredGroup& group);

}  // namespace zerodrift
