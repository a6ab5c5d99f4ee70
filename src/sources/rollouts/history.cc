#include "sources/rollouts/history.h"

namespace zerodrift {

void RewardHistory::record(const Batch& batch, int64_t step, const Options& options) {
  std::vector<ScoredGroup>& groups = by_batch_[batch.index] = scored_groups(batch, step, options);
  if (!batch.refill) return;
  groups.insert(groups.end(), batch.refill->discarded.begin(), batch.refill->discarded.end());
}

std::vector<ScoredGroup> RewardHistory::before(int64_t index) const {
  std::vector<ScoredGroup> all;
  for (const auto& [batch, groups] : by_batch_) {
    if (batch < index) all.insert(all.end(), groups.begin(), groups.end());
  }
  return all;
}

void RewardHistory::write(const Path& path) const {
  if (by_batch_.empty()) return;
  StagedFile staged(path);
  for (const auto& [batch, groups] : by_batch_) {
    staged.file().write(json_line({{"batch", batch}, {"groups", groups}}) + "\n");
  }
  staged.commit();
}

void RewardHistory::read(const Path& path) {
  read_json_lines(path, 0, [&](const Json& line, int64_t) {
    line.at("groups").get_to(by_batch_[line.at("batch")]);
    return true;
  });
}

}  // namespace zerodrift
