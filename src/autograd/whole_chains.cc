#include "autograd/whole_chains.h"

#include <deque>
#include <vector>

namespace zerodrift {

// What one call does, in this order.
struct WholeChains::Work {
  std::vector<Copy> completing;
  std::vector<GradientTerm> completed;  // of held rows
  std::vector<GradientTerm> direct;     // of the caller's rows
  std::vector<Copy> remainders;
  std::deque<std::vector<RowRun>> runs;  // that those terms point to
};

bool WholeChains::holds(ParameterId weight) const {
  const auto first = held_.lower_bound({weight, 0});
  return first != held_.end() && first->first.first == weight;
}

// Moves the run's last rows into the held chain, and returns what is left of the run.
RowRun WholeChains::complete_held_chain(const GradientTerm& term, RowRun run, Work& work) {
  const auto found = held_.find({term.weight, run.pack});
  if (found == held_.end() || found->second.rows == 0) return run;
  Held& held = found->second;
  const int64_t count = std::min(kChainLength - held.rows, run.rows.size());
  const Range from{run.rows.end - count, run.rows.end};
  run.rows.end -= count;
  held.rows += count;
  const Range filled{kChainLength - held.rows, kChainLength};
  if (count > 0) {
    const Range to = Range{0, count}.shifted(filled.begin);
    work.completing.push_back({term.dy.slice(from), held.dy.slice(to)});
    work.completing.push_back({term.x.slice(from), held.x.slice(to)});
  }
  const bool closes = run.closes_pack && run.rows.empty();
  if (held.rows < kChainLength && !closes) return run;
  work.completed.push_back(
      {term.weight, held.dy.slice(filled), held.x.slice(filled),
       work.runs.emplace_back(1, RowRun{{0, std::exchange(held.rows, 0)}, closes, run.pack})});
  run.closes_pack = run.closes_pack && !closes;
  return run;
}

// Holds back the first rows of a run that make no whole chain, and returns the others.
RowRun WholeChains::hold_remainder(const GradientTerm& term, RowRun run, Work& work) {
  const int64_t count = run.rows.size() % kChainLength;
  if (run.closes_pack || count == 0) return run;
  Held& held = held_[{term.weight, run.pack}];
  if (!held.dy) {
    held = {device_.empty(kChainLength, term.dy.cols()),
            device_.empty(kChainLength, term.x.cols())};
  }
  held.rows = count;
  const Range from = Range{0, count}.shifted(run.rows.begin);
  const Range to{kChainLength - count, kChainLength};
  work.remainders.push_back({term.dy.slice(from), held.dy.slice(to)});
  work.remainders.push_back({term.x.slice(from), held.x.slice(to)});
  run.rows.begin += count;
  return run;
}

void WholeChains::add(std::span<const GradientTerm> terms, const Sum& sum) {
  Work work;
  for (const GradientTerm& term : terms) {
    work.direct.push_back(term);
    if (!term.dy || !holds_rows_of(term.dy.cols(), term.x.cols())) continue;
    std::vector<RowRun>& runs = work.runs.emplace_back();
    for (const RowRun& run : term.runs) {
      runs.push_back(hold_remainder(term, complete_held_chain(term, run, work), work));
      if (run.closes_pack) held_.erase({term.weight, run.pack});
    }
    work.direct.back().runs = runs;
  }
  if (!work.completing.empty()) device_.copy_all(work.completing);
  if (!work.completed.empty()) sum(work.completed);
  sum(work.direct);
  if (!work.remainders.empty()) device_.copy_all(work.remainders);
}

}  // namespace zerodrift
