#pragma once

#include <cstdint>
#include <vector>

#include "zerodrift/options.h"

namespace zerodrift {

// How long a run was meant to be. A resume may make it longer, so there is a history.
class RunLength {
 public:
  struct Span {
    int64_t from_step = 0;  // updates made when this length took effect
    int64_t total_steps = 0;
  };

  explicit RunLength(std::vector<Span> history) : history_(std::move(history)) {}

  const std::vector<Span>& history() const { return history_; }
  int64_t total() const { return history_.back().total_steps; }
  void extend(int64_t step, int64_t total_steps) { history_.push_back({step, total_steps}); }

  // Of the update that follows `step` others, as transformers schedules it.
  double learning_rate(const Options& options, int64_t step) const;

 private:
  std::vector<Span> history_;
};

int64_t planned_steps(const Options& options, int64_t steps_per_epoch);

// A value below 1 is a fraction of the total, rounded up.
int64_t steps_from(double count_or_fraction, int64_t total_steps);

}  // namespace zerodrift
