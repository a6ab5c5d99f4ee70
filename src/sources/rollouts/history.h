#pragma once

#include <map>

#include "sources/rollouts/batch.h"

namespace zerodrift {

// The rows and rewards of the batches so far, for select_prompts.
class RewardHistory {
 public:
  // Replaces what it had for a batch of that index.
  void record(const Batch& batch, int64_t step, const Options& options);
  // The groups of the batches before `index`, oldest first.
  std::vector<ScoredGroup> before(int64_t index) const;

  void write(const Path& path) const;
  void read(const Path& path);

 private:
  std::map<int64_t, std::vector<ScoredGroup>> by_batch_;
};

}  // namespace zerodrift
