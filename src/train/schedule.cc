#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

int64_t whole(double steps) { return static_cast<int64_t>(std::min(steps, 0x1p53)); }

}  // namespace

int64_t planned_steps(const Options& options, int64_t steps_per_epoch) {
  if (options.max_steps > 0) return options.max_steps;
  return whole(std::ceil(options.num_train_epochs * static_cast<double>(steps_per_epoch)));
}

int64_t steps_from(double count_or_fraction, int64_t total_steps) {
  if (count_or_fraction >= 1) return whole(count_or_fraction);
  return whole(std::ceil(count_or_fraction * static_cast<double>(total_steps)));
}

double RunLength::learning_rate(const Options& options, int64_t step) const {
  const std::string& type = options.lr_scheduler_type;
  if (type == "constant") return options.learning_rate;
  int64_t total = 0;
  for (const Span& span : history_) {
    if (span.from_step <= step) total = span.total_steps;
  }
  const int64_t warmup = steps_from(options.warmup_steps, total);
  const auto share = [](int64_t part, int64_t all) {
    return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(all, 1));
  };
  double factor = 1;
  if (step < warmup) {
    factor = share(step, warmup);
  } else if (type == "linear") {
    factor = share(total - step, total - warmup);
  } else if (type == "cosine") {
    factor = (1 + math::sincos(std::numbers::pi * share(step - warmup, total - warmup)).cos) / 2;
  }
  return options.learning_rate * factor;
}

}  // namespace zerodrift
