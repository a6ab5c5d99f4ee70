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

void Gradients::cut_chains(const RowRun& run, OpenPack& pack, WeightGradient& sum,
                           std::vector<Copy>& waiting) const {
  int64_t& rows = pack.rows;
  // A chain can pause after any multiple of this many rows.
  const int64_t stride = sum.dy && device_.uses_tensor_cores() ? kMmaDepth : 1;
  if (run.rows.empty() && (rows == 0 || !run.closes_pack)) return;
  int64_t end = run.rows.end;
  do {
    const int64_t count = std::min(kChainLength - rows % kChainLength, end - run.rows.begin);
    Chain chain{.rows = {end - count, end},
                .resumes = rows % kChainLength != 0,
                .follows = rows >= kChainLength,
                .waiting = static_cast<int32_t>(rows % stride)};
    ZD_CHECK(chain.waiting == 0 || sum.chains.empty());
    end -= count;
    rows += count;
    chain.closes_pack = run.closes_pack && end == run.rows.begin;
    chain.suspends = !chain.closes_pack && rows % kChainLength != 0;
    if (const int64_t left = rows % stride; chain.suspends && left > 0) {
      if (!pack.waiting_dy) {
        pack.waiting_dy = device_.empty(kMmaDepth, sum.dy.cols());
        pack.waiting_x = device_.empty(kMmaDepth, sum.x.cols());
      }
      const Range from{end, end + std::min(left, count)};
      const Range to = Range{0, from.size()}.shifted(kMmaDepth - left);
      waiting.push_back({sum.dy.slice(from), pack.waiting_dy.slice(to)});
      waiting.push_back({sum.x.slice(from), pack.waiting_x.slice(to)});
      if (chain.terms() == left) chain.waiting = 0;  // not one instruction is full yet
      chain.rows.begin = from.end;
    }
    sum.chains.push_back(chain);
  } while (end > run.rows.begin);
  sum.waiting_dy = pack.waiting_dy;
  sum.waiting_x = pack.waiting_x;
  if (run.closes_pack) rows = 0;
}

WeightGradient Gradients::plan(const GradientTerm& term, std::vector<Copy>& waiting) {
  OpenPack open;
  if (auto node = open_.extract(term.weight)) open = std::move(node.mapped());
  WeightGradient sum{.dy = term.dy, .x = term.x, .total = totals_[term.weight]};
  for (const RowRun& run : term.runs) cut_chains(run, open, sum, waiting);
  if (open.rows >= kChainLength && !open.partial) open.partial = device_.empty_like(sum.total);
  if (open.rows % kChainLength != 0 && !open.chain) open.chain = device_.empty_like(sum.total);
  sum.partial = open.partial;
  sum.chain = open.chain;
  if (open.rows > 0) open_.emplace(term.weight, std::move(open));
  return sum;
}

void Gradients::accumulate(std::span<const GradientTerm> terms) {
  regroup(terms, [this](std::span<const GradientTerm> part) { add_to_totals(part); });
}

void Gradients::regroup(std::span<const GradientTerm> terms, const WholeChains::Sum& sum) {
  std::vector<GradientTerm> trained(terms.begin(), terms.end());
  std::erase_if(trained, [&](const GradientTerm& term) { return !trains(term.weight); });
  whole_chains_.add(trained, sum);
}

void Gradients::add_to_totals(std::span<const GradientTerm> terms) {
  std::vector<WeightGradient> sums;
  std::vector<Copy> waiting;
  for (const GradientTerm& term : terms) {
    if (!totals_[term.weight]) continue;
    if (WeightGradient sum = plan(term, waiting); !sum.chains.empty())
      sums.push_back(std::move(sum));
  }
  if (!sums.empty()) device_.weight_gradient(sums);
  device_.copy_all(waiting);
}

void Gradients::accumulate_rows(ParameterId table, int32_t /*pack*/, const Tensor& dy,
                                const RowLists& lists) {
  if (totals_[table]) device_.add_rows(dy, lists, table == tied_ ? tied_lookups_ : totals_[table]);
}

void Gradients::finish() {
  ZD_CHECK(open_.empty() && whole_chains_.empty());
  if (!tied_lookups_) return;
  device_.add(totals_[tied_], 1, tied_lookups_, totals_[tied_], Precision::kFloat32);
  device_.clear(tied_lookups_);
}

void Gradients::clear() {
  open_.clear();
  whole_chains_.clear();
  for (const Tensor& total : totals_) device_.clear(total);
  device_.clear(tied_lookups_);
}

}  // namespace zerodrift
