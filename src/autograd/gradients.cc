#include "autograd/gradients.h"

#include <algorithm>

namespace zerodrift {

Gradients::Gradients(Device& device, const Parameters& parameters, ParameterId tied,
                     const std::function<bool(ParameterId)>& owned)
    : device_(device), tied_(tied) {
  for (const Parameter& parameter : parameters) {
    const bool kept =
        parameter.trained && (!owned || owned(static_cast<ParameterId>(totals_.size())));
    trained_.push_back(parameter.trained);
    totals_.push_back(kept ? device.zeros(parameter.rows, parameter.cols) : Tensor());
  }
  if (tied != kNoParameter && totals_[tied]) {
    tied_lookups_ = device.zeros(parameters[tied].rows, parameters[tied].cols);
  }
}

void Gradients::cut_chains(const RowRun& run, int64_t& rows, std::vector<Chain>& chains) {
  if (run.rows.empty() && (rows == 0 || !run.closes_pack)) return;
  int64_t end = run.rows.end;
  do {
    const int64_t count = std::min(kChainLength - rows % kChainLength, end - run.rows.begin);
    Chain chain{.rows = {end - count, end},
                .resumes = rows % kChainLength != 0,
                .follows = rows >= kChainLength};
    end -= count;
    rows += count;
    chain.closes_pack = run.closes_pack && end == run.rows.begin;
    chain.suspends = !chain.closes_pack && rows % kChainLength != 0;
    chains.push_back(chain);
  } while (end > run.rows.begin);
  if (run.closes_pack) rows = 0;
}

WeightGradient Gradients::plan(const GradientTerm& term) {
  OpenPack open;
  if (auto node = open_.extract(term.weight)) open = std::move(node.mapped());
  WeightGradient sum{.dy = term.dy, .x = term.x, .total = totals_[term.weight]};
  for (const RowRun& run : term.runs) cut_chains(run, open.rows, sum.chains);
  if (open.rows >= kChainLength && !open.partial) open.partial = device_.empty_like(sum.total);
  if (open.rows % kChainLength != 0 && !open.chain) open.chain = device_.empty_like(sum.total);
  sum.partial = open.partial;
  sum.chain = open.chain;
  if (open.rows > 0) open_.emplace(term.weight, std::move(open));
  return sum;
}

void Gradients::accumulate(std::span<const GradientTerm> terms) {
  std::vector<WeightGradient> sums;
  for (const GradientTerm& term : terms) {
    if (!totals_[term.weight]) continue;
    if (WeightGradient sum = plan(term); !sum.chains.empty()) sums.push_back(std::move(sum));
  }
  if (!sums.empty()) device_.weight_gradient(sums);
}

void Gradients::accumulate_rows(ParameterId table, int32_t /*pack*/, const Tensor& dy,
                                const RowLists& lists) {
  if (totals_[table]) device_.add_rows(dy, lists, table == tied_ ? tied_lookups_ : totals_[table]);
}

void Gradients::finish() {
  ZD_CHECK(open_.empty());
  if (!tied_lookups_) return;
  device_.add(totals_[tied_], 1, tied_lookups_, totals_[tied_], Precision::kFloat32);
  device_.clear(tied_lookups_);
}

void Gradients::clear() {
  open_.clear();
  for (const Tensor& total : totals_) device_.clear(total);
  device_.clear(tied_lookups_);
}

}  // namespace zerodrift
