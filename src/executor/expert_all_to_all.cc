#include "executor/expert_all_to_all.h"

#include <utility>

namespace zerodrift {

ExpertAllToAll::ExpertAllToAll(const WorkerContext& context, Range ranks)
    : ranks_(context.communicator, ranks),
      transport_(context.transport()),
      device_(context.device()),
      active_experts_(context.model().spec().active_experts()) {}

void ExpertAllToAll::set_limits(const WorkLimits& limits) {
  capacity_ = kChunksPerExpertRound * limits.chunk_rows * active_experts_;
}

std::vector<ExpertRound> ExpertAllToAll::agree_on_rounds(const std::vector<Segment>& sorted) const {
  const std::vector<RowRun>& runs = sorted.front().runs;
  ZD_CHECK(runs.size() <= 1 && capacity_ > 0);
  const RowRun run = runs.empty() ? RowRun() : runs.front();
  ExpertLoad own{{}, capacity_, !runs.empty(), run.closes_pack, run.pack};
  for (const Segment& one : sorted) own.rows.push_back(static_cast<int32_t>(one.rows.size()));
  std::vector<ExpertLoad> loads;
  for (const Bytes& bytes : ranks_.all_gather(encode(own))) {
    loads.push_back(decode<ExpertLoad>(bytes));
  }
  return plan_expert_rounds(loads, ranks_.position());
}

Tensor ExpertAllToAll::gathered(const Tensor& source, Indices rows) const {
  Tensor result = device_.empty_like(source);
  device_.combine({source, rows}, result, Precision::kFloat32);
  return result;
}

void ExpertAllToAll::transfer(const Tensor& source, std::span<const Range> from,
                              const Tensor& target, std::span<const Range> to) {
  std::vector<TensorMessage> sends;
  std::vector<TensorMessage> receives;
  for (int64_t peer = 0; peer < ranks_.size(); ++peer) {
    sends.push_back({ranks_.rank_at(peer), source.slice(from[peer])});
    receives.push_back({ranks_.rank_at(peer), target.slice(to[peer])});
  }
  transport_.exchange(sends, receives);
}

Tensor ExpertAllToAll::to_experts(const ExpertRound& round, const Tensor& sorted) {
  Tensor arrived = device_.empty(round.received.back().end, sorted.cols(), sorted.dtype());
  transfer(sorted, round.sent, arrived, round.received);
  arrived = device_.cast(arrived, DType::kFloat32);
  return gathered(arrived, round.arrival_row);
}

void ExpertAllToAll::from_experts(const ExpertRound& round, Tensor worked, const Tensor& sorted) {
  worked = gathered(worked, round.working_row);
  worked = device_.cast(worked, sorted.dtype());
  transfer(worked, round.received, sorted, round.sent);
}

// Activations travel in the type that they are rounded to, which loses nothing.
Tensor ExpertAllToAll::run_round(Pass pass, const Experts& experts, const ExpertRound& round,
                                 const Var& sorted, Trace* trace) {
  pass.segments = round.segments;
  pass.tape = trace != nullptr ? &trace->tape : nullptr;
  Tensor rows = to_experts(round, device_.cast(sorted.value, dtype_for(sorted.precision)));
  const Var x = pass.track(std::move(rows), sorted.precision);
  const Var y = experts(pass, x);
  ZD_CHECK(y.precision == pass.precision);
  if (trace != nullptr) {
    trace->input = x.gradient;
    trace->output = y.gradient;
  }
  return y.value;
}

Var ExpertAllToAll::apply(const Pass& by_expert, const Var& sorted, const Experts& experts) {
  std::vector<ExpertRound> rounds = agree_on_rounds(*by_expert.segments);
  const auto first = by_expert.tape != nullptr
                         ? std::make_shared<Trace>(Trace{Tape(by_expert.tape->saved_dtype())})
                         : nullptr;
  const Tensor results =
      device_.empty(sorted.value.rows(), sorted.value.cols(), dtype_for(by_expert.precision));
  // Round 0 goes forward last and backward first, so its tape is never held beside another round.
  for (int64_t i = std::ssize(rounds) - 1; i >= 0; --i) {
    Trace* trace = i == 0 ? first.get() : nullptr;
    from_experts(rounds[i], run_round(by_expert, experts, rounds[i], sorted, trace), results);
  }
  Var y = by_expert.track(device_.cast(results, DType::kFloat32));
  if (!first) return y;

  const Saved saved = rounds.size() > 1 ? by_expert.save_or_recompute(sorted) : nullptr;
  by_expert.on_backward(
      y, [this, experts, first, saved, rounds = std::move(rounds), precision = sorted.precision,
          slot = sorted.gradient](const Pass& pass, const Tensor& dy) {
        Tensor dx = device_.empty_like(dy);
        const auto go_back = [&](const ExpertRound& round, Trace& trace) {
          *trace.output = to_experts(round, dy);
          trace.tape.backward();
          from_experts(round, Pass::take(trace.input), dx);
        };
        go_back(rounds[0], *first);
        for (const ExpertRound& round : std::span(rounds).subspan(1)) {
          Trace again{Tape()};
          run_round(pass, experts, round, {saved(), precision}, &again);
          go_back(round, again);
        }
        pass.add_gradient(slot, std::move(dx));
      });
  return y;
}

}  // namespace zerodrift
