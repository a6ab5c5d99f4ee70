#include "api/parting.h"

#include <algorithm>
#include <tuple>

#include "base/check.h"

namespace zerodrift {
namespace {

// The log has no unfiltered log-probs.
bool same_in_log(const Trajectory& a, const Trajectory& b) {
  return std::tie(a.tokens, a.logprobs, a.finished, a.fed, a.requests) ==
             std::tie(b.tokens, b.logprobs, b.finished, b.fed, b.requests) &&
         std::ranges::equal(a.later, b.later, [](const Trajectory& x, const Trajectory& y) {
           return x.own_prompt == y.own_prompt && same_in_log(x, y);
         });
}

// The first token at which two completions differ, if it was fed to either.
std::optional<int64_t> parted_in_feedback(const Trajectory& a, const Trajectory& b) {
  const int64_t t =
      std::min(std::ranges::mismatch(a.tokens, b.tokens).in1 - a.tokens.begin(),
               std::ranges::mismatch(a.logprobs, b.logprobs).in1 - a.logprobs.begin());
  const auto holds_it = [t](const Range& span) { return span.begin <= t && t < span.end; };
  if (std::ranges::any_of(a.fed, holds_it) || std::ranges::any_of(b.fed, holds_it)) return t;
  return std::nullopt;
}

bool same_prompts(const TrajectoryGroup& a, const TrajectoryGroup& b) {
  const auto [ours, theirs] = std::ranges::mismatch(
      a.trajectories, b.trajectories, {}, &Trajectory::own_prompt, &Trajectory::own_prompt);
  return a.prompt == b.prompt && (ours == a.trajectories.end() || theirs == b.trajectories.end());
}

}  // namespace

std::optional<Parting> compare_groups(std::span<const TrajectoryGroup> first,
                                      std::span<const TrajectoryGroup> second) {
  if (first.size() != second.size()) {
    return Parting{"prompts",
                   fmt::format("the batches have {} and {} groups", first.size(), second.size())};
  }
  for (size_t g = 0; g < first.size(); ++g) {
    if (!same_prompts(first[g], second[g])) {
      return Parting{"prompts", fmt::format("group {} has different prompts, from rows {} and {}",
                                            g, first[g].row, second[g].row)};
    }
  }
  for (size_t g = 0; g < first.size(); ++g) {
    const auto& ours = first[g].trajectories;
    const auto& theirs = second[g].trajectories;
    const auto [a, b] = std::ranges::mismatch(ours, theirs, same_in_log);
    if (a == ours.end() && b == theirs.end()) continue;
    const bool both = a != ours.end() && b != theirs.end();
    if (const auto token = both ? parted_in_feedback(*a, *b) : std::nullopt) {
      return Parting{"tools", fmt::format("completion {} of group {} got different results from a "
                                          "tool, from its token {} on",
                                          a - ours.begin(), g, *token)};
    }
    const bool same_tokens = both && a->tokens == b->tokens;
    if (same_tokens && a->logprobs == b->logprobs && !a->requests.empty()) {
      return Parting{
          "samples",
          fmt::format("episode {} of group {} has different requests or later trajectories",
                      a - ours.begin(), g)};
    }
    return Parting{"samples",
                   fmt::format("completion {} of group {} has different {}", a - ours.begin(), g,
                               same_tokens ? "log-probs" : "tokens")};
  }
  return std::nullopt;
}

}  // namespace zerodrift
