#include "executor/sharded_gradients.h"

#include <algorithm>
#include <numeric>

#include "comm/in_background.h"

namespace zerodrift {

namespace {

// List i is the one row i.
RowLists one_row_each(std::vector<int32_t> targets) {
  RowLists lists{std::move(targets), {}, {}};
  lists.offsets.resize(lists.targets.size() + 1);
  std::iota(lists.offsets.begin(), lists.offsets.end(), 0);
  lists.sources = {lists.offsets.begin(), lists.offsets.end() - 1};
  return lists;
}

}  // namespace

ShardedGradients::ShardedGradients(const WorkerContext& context, TensorTransport& transport)
    : Gradients(context.device(), context.model().parameters(), context.model().tied_embedding(),
                [&](ParameterId id) { return context.layout.owner(id) == context.rank(); }),
      rank_(context.rank()),
      parameters_(context.model().parameters()),
      layout_(context.layout),
      learners_(context.communicator, context.layout.learners(), Channel::kGradients),
      transport_(transport),
      communicator_(context.communicator),
      overlaps_(context.plan.limits.overlaps_gradients) {}

// If no other rank works on an expert, its packs close here in their order. So they can join the
// total at once, until one of them has had to wait.
bool ShardedGradients::joins_total_at_once(const GradientTerm& term) const {
  if (layout_.learner_parallel() < learners_.size() || parameters_[term.weight].expert < 0) {
    return false;
  }
  const auto first = partials_.lower_bound({term.weight, 0});
  const bool waits =
      holds_rows(term.weight) || (first != partials_.end() && first->first.first == term.weight);
  return !waits && std::ranges::all_of(term.runs, &RowRun::closes_pack);
}

void ShardedGradients::accumulate(std::span<const GradientTerm> terms) {
  std::vector<GradientTerm> at_once;
  std::vector<GradientTerm> others;
  for (const GradientTerm& term : terms) {
    (joins_total_at_once(term) ? at_once : others).push_back(term);
  }
  add_to_totals(at_once);
  regroup(others, [this](std::span<const GradientTerm> part) { add_to_partials(part); });
}

void ShardedGradients::add_to_partials(std::span<const GradientTerm> terms) {
  std::vector<WeightGradient> sums;
  std::vector<Copy> waiting;
  for (const GradientTerm& term : terms) {
    const Parameter& parameter = parameters_[term.weight];
    for (const RowRun& run : term.runs) {
      const std::pair key(term.weight, run.pack);
      if (run.rows.empty() && !partials_.contains(key)) continue;
      Partial& partial = partials_[key];
      WeightGradient sum{.dy = term.dy, .x = term.x};
      cut_chains(run, partial, sum, waiting);
      // The pack's partial stays where it is, instead of joining a total.
      for (Chain& chain : sum.chains) chain.closes_pack = false;
      if (!partial.partial) partial.partial = device().empty(parameter.rows, parameter.cols);
      if (partial.rows % kChainLength != 0 && !partial.chain) {
        partial.chain = device().empty_like(partial.partial);
      }
      sum.total = sum.partial = partial.partial;
      sum.chain = run.closes_pack ? std::exchange(partial.chain, Tensor()) : partial.chain;
      if (run.closes_pack) partial.waiting_dy = partial.waiting_x = {};
      if (!sum.chains.empty()) sums.push_back(std::move(sum));
    }
  }
  if (!sums.empty()) device().weight_gradient(sums);
  device().copy_all(waiting);
}

void ShardedGradients::accumulate_rows(ParameterId table, int32_t pack, const Tensor& dy,
                                       const RowLists& lists) {
  if (!trains(table) || lists.targets.empty()) return;
  Partial& partial = partials_[{table, pack}];
  partial.table_rows = lists.targets;
  partial.partial = device().zeros(std::ssize(lists.targets), dy.cols());
  RowLists compact = lists;
  std::iota(compact.targets.begin(), compact.targets.end(), 0);
  device().add_rows(dy, compact, partial.partial);
}

int64_t ShardedGradients::rows_of(const Label& label) const {
  return label.rows.empty() ? parameters_[label.id].rows : std::ssize(label.rows);
}

// Neighbouring stages add to different totals, so the two threads never meet in one.
void ShardedGradients::end_stage() {
  if (!overlaps_) return fold_stage(std::exchange(partials_, {}));
  if (folding_.valid()) folding_.get();
  folding_ =
      in_background(communicator_, [this, partials = std::exchange(partials_, {})]() mutable {
        fold_stage(std::move(partials));
      });
}

void ShardedGradients::finish() {
  if (folding_.valid()) folding_.get();
  Gradients::finish();
}

void ShardedGradients::fold_stage(Partials partials) {
  std::vector<Label> own;
  for (const auto& [key, partial] : partials) {
    ZD_CHECK(partial.rows == 0);
    own.push_back({key.second, key.first, rank_, partial.table_rows});
  }
  std::vector<Label> all;
  for (const Bytes& bytes : learners_.all_gather(encode(own))) {
    for (Label& label : decode<std::vector<Label>>(bytes)) all.push_back(std::move(label));
  }
  std::sort(all.begin(), all.end(), [](const Label& a, const Label& b) {
    return std::tie(a.pack, a.id) < std::tie(b.pack, b.id);
  });

  // Each owner takes its partials in that order, a bounded batch in each round.
  std::vector<std::vector<Label>> rounds;
  std::vector<size_t> round_of(learners_.size());
  std::vector<int64_t> filled(learners_.size());
  for (Label& label : all) {
    const int owner = layout_.owner(label.id);
    const int64_t bytes =
        label.holder == owner ? 0 : rows_of(label) * parameters_[label.id].cols * 4;
    if (filled[owner] > 0 && filled[owner] + bytes > kTransferBytes) {
      ++round_of[owner];
      filled[owner] = 0;
    }
    filled[owner] += bytes;
    rounds.resize(std::max(rounds.size(), round_of[owner] + 1));
    rounds[round_of[owner]].push_back(std::move(label));
  }
  for (const std::vector<Label>& batch : rounds) fold(batch, partials);
}

void ShardedGradients::fold(std::span<const Label> batch, Partials& partials) {
  std::vector<TensorMessage> sends;
  std::vector<TensorMessage> receives;
  std::vector<std::pair<const Label*, Tensor>> mine;
  for (const Label& label : batch) {
    const int owner = layout_.owner(label.id);
    Tensor tensor;
    if (label.holder == rank_) {
      tensor = partials.extract({label.id, label.pack}).mapped().partial;
      if (owner != rank_) sends.push_back({owner, tensor});
    } else if (owner == rank_) {
      tensor = device().empty(rows_of(label), parameters_[label.id].cols);
      receives.push_back({label.holder, tensor});
    }
    if (owner == rank_) mine.emplace_back(&label, tensor);
  }
  transport_.exchange(sends, receives);
  for (const auto& [label, tensor] : mine) {
    if (label->rows.empty()) {
      const Tensor& total = totals()[label->id];
      device().add(total, 1, tensor, total, Precision::kFloat32);
    } else {
      Gradients::accumulate_rows(label->id, label->pack, tensor, one_row_each(label->rows));
    }
  }
}

}  // namespace zerodrift
