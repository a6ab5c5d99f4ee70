#include "executor/expert_all_to_all.h"

#include "plan/rank_layout.h"

namespace zerodrift {
namespace {

// What one rank sends to one expert.
struct Load {
  int32_t rows = 0;
  bool in_pack = false;  // the sender is learning from a pack, and these are its next rows
  bool closes_pack = false;
  int32_t pack = 0;
};

}  // namespace

// One layer's exchange. Each direction is the other's backward pass. Rows arrive by sender and then
// by expert, and are worked on by expert and then by sender.
class ExpertAllToAll::Exchange {
 public:
  Exchange(ExpertAllToAll& owner, const std::vector<Segment>& sorted) : owner_(owner) {
    const ProcessGroup& team = owner.ranks_;
    const auto experts_at = [&](int64_t position) {
      return RankLayout::experts_of(position, team.size(), std::ssize(sorted));
    };
    std::vector<Bytes> outgoing;
    for (int64_t peer = 0; peer < team.size(); ++peer) {
      const Range experts = experts_at(peer);
      std::vector<Load> loads;
      for (const Segment& segment : std::span(sorted).subspan(experts.begin, experts.size())) {
        ZD_CHECK(segment.runs.size() <= 1);
        const RowRun run = segment.runs.empty() ? RowRun() : segment.runs.front();
        loads.push_back({static_cast<int32_t>(segment.rows.size()), !segment.runs.empty(),
                         run.closes_pack, run.pack});
      }
      outgoing.push_back(encode(loads));
      sent_.push_back({sorted[experts.begin].rows.begin, sorted[experts.end - 1].rows.end});
    }

    std::vector<std::vector<Load>> loads;
    std::vector<int64_t> next;  // by sender, its next row among those that arrive
    for (const Bytes& bytes : team.all_to_all(std::move(outgoing))) {
      Range rows = received_.empty() ? Range() : Range{received_.back().end, received_.back().end};
      for (const Load& load : loads.emplace_back(decode<std::vector<Load>>(bytes)))
        rows.end += load.rows;
      received_.push_back(rows);
      next.push_back(rows.begin);
    }

    working_row_.resize(received_.back().end);
    std::vector<Segment> own;
    const Range experts = experts_at(team.position());
    for (int64_t e = 0; e < experts.size(); ++e) {
      Segment segment{static_cast<int32_t>(experts.begin + e),
                      {std::ssize(arrival_row_), std::ssize(arrival_row_)}};
      for (int64_t peer = 0; peer < team.size(); ++peer) {
        const Load load = loads[peer][e];
        if (load.in_pack) {
          segment.runs.push_back(
              {Range{0, load.rows}.shifted(segment.rows.size()), load.closes_pack, load.pack});
        }
        for (int32_t i = 0; i < load.rows; ++i) {
          working_row_[next[peer]] = static_cast<int32_t>(segment.rows.end++);
          arrival_row_.push_back(static_cast<int32_t>(next[peer]++));
        }
      }
      own.push_back(std::move(segment));
    }
    segments = std::make_shared<const std::vector<Segment>>(std::move(own));
  }

  // Rows travel as `dtype`, which must lose nothing.
  Tensor to_experts(const Tensor& sorted, DType dtype) const {
    return gathered(move(sorted, sent_, received_, dtype), arrival_row_);
  }
  Tensor from_experts(const Tensor& worked, DType dtype) const {
    return move(gathered(worked, working_row_), received_, sent_, dtype);
  }

  Segments segments;  // of the rows that arrive here

 private:
  Tensor gathered(const Tensor& source, Indices rows) const {
    Tensor result = owner_.device_.empty_like(source);
    owner_.device_.combine({source, rows}, result, Precision::kFloat32);
    return result;
  }

  Tensor move(Tensor source, std::span<const Range> from, std::span<const Range> to,
              DType dtype) const {
    source = owner_.device_.cast(source, dtype);
    const Tensor target = owner_.device_.empty(to.back().end, source.cols(), dtype);
    std::vector<TensorMessage> sends;
    std::vector<TensorMessage> receives;
    for (int64_t peer = 0; peer < owner_.ranks_.size(); ++peer) {
      sends.push_back({owner_.ranks_.rank_at(peer), source.slice(from[peer])});
      receives.push_back({owner_.ranks_.rank_at(peer), target.slice(to[peer])});
    }
    owner_.transport_.exchange(sends, receives);
    return owner_.device_.cast(target, DType::kFloat32);
  }

  ExpertAllToAll& owner_;
  std::vector<Range> sent_;  // by peer
  std::vector<Range> received_;
  std::vector<int32_t> arrival_row_;  // by working row
  std::vector<int32_t> working_row_;  // by arrival row
};

Var ExpertAllToAll::apply(const Pass& by_expert, const Var& sorted, const Experts& experts) {
  const auto exchange = std::make_shared<const Exchange>(*this, *by_expert.segments);
  using Direction = Tensor (Exchange::*)(const Tensor&, DType) const;
  // Activations travel in the type that they are rounded to, and gradients in FP32.
  const auto travel = [&](const Var& x, Direction forward, Direction backward) {
    Var y = by_expert.track((*exchange.*forward)(x.value, dtype_for(x.precision)), x.precision);
    by_expert.on_backward(y,
                          [exchange, backward, slot = x.gradient](const Pass& p, const Tensor& dy) {
                            p.add_gradient(slot, (*exchange.*backward)(dy, DType::kFloat32));
                          });
    return y;
  };
  Pass here = by_expert;
  here.segments = exchange->segments;
  const Var worked = experts(here, travel(sorted, &Exchange::to_experts, &Exchange::from_experts));
  return travel(worked, &Exchange::from_experts, &Exchange::to_experts);
}

}  // namespace zerodrift
