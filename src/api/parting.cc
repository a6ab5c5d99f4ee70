#include "api/parting.h"

#include <algorithm>
#include <tuple>

#include "base/check.h"

namespace zerodrift {
namespace {

// The log has no unfiltered log-probs.
bool same_in_log(const Trajectory& a, const Trajectory& b) {
  return std::tie(a.tokens, a.logprobs, a.finished, a.fed) ==
         std::tie(b.tokens, b.logprobs, b.finished, b.fed);
}

}  // namespace

std::optional<Parting> compare_groups(std::span<const TrajectoryGroup> first,
                                      std::span<const TrajectoryGroup> second) {
  if (first.size() != second.size()) {
    return Parting{"prompts",
                   fmt::format("the batches have {} and {} groups", first.size(), second.size())};
  }
  for (size_t g = 0; g < first.size(); ++g) {
    if (first[g].prompt != second[g].prompt) {
      return Parting{"prompts", fmt::format("group {} has different prompts, from rows {} and {}",
                                            g, first[g].row, second[g].row)};
    }
  }
  for (size_t g = 0; g < first.size(); ++g) {
    const auto& ours = first[g].trajectories;
    const auto& theirs = second[g].trajectories;
    const auto [a, b] = std::ranges::mismatch(ours, theirs, same_in_log);
    if (a == ours.end() && b == theirs.end()) continue;
    const bool same_tokens = a != ours.end() && b != theirs.end() && a->tokens == b->tokens;
    return Parting{"samples",
                   fmt::format("completion {} of group {} has different {}", a - ours.begin(), g,
                               same_tokens ? "log-probs" : "tokens")};
  }
  return std::nullopt;
}

}  // namespace zerodrift
