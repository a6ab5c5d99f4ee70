#include "ranks/expert_team.h"

#include "plan/rank_layout.h"

namespace zerodrift {
namespace {

// What one rank sends to one expert.
struct Load {
  int32_t rows = 0;
  bool in_group = false;  // the sender is learning from a group, and these are its next rows
  bool closes_group = false;
};

}  // namespace

// Rows arrive by sender and then by expert, and are worked on by expert and then by sender.
class ExpertTeam::Trip : public Journey {
 public:
  Trip(ExpertTeam& owner, const Assignment& assignment) : owner_(owner) {
    const Team& team = owner.team_;
    const std::vector<Segment>& sorted = *assignment.segments;
    const auto experts_at = [&](int64_t position) {
      return RankLayout::experts_of(position, team.size(), std::ssize(sorted));
    };
    std::vector<Bytes> outgoing;
    for (int64_t peer = 0; peer < team.size(); ++peer) {
      const Range experts = experts_at(peer);
      std::vector<Load> loads;
      for (const Segment& segment : std::span(sorted).subspan(experts.begin, experts.size())) {
        ZD_CHECK(segment.runs.size() <= 1);
        loads.push_back({static_cast<int32_t>(segment.rows.size()), !segment.runs.empty(),
                         !segment.runs.empty() && segment.runs.front().closes_group});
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
        if (load.in_group) {
          segment.runs.push_back({Range{0, load.rows}.shifted(segment.rows.size()),
                                  load.closes_group, team.rank_at(peer)});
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

  Tensor out(const Tensor& sorted) const override {
    return gathered(move(sorted, sent_, received_), arrival_row_);
  }

  Tensor back(const Tensor& worked) const override {
    return move(gathered(worked, working_row_), received_, sent_);
  }

 private:
  Tensor gathered(const Tensor& source, Indices rows) const {
    Tensor result = owner_.device_.empty_like(source);
    owner_.device_.combine({source, rows}, result, Precision::kFloat32);
    return result;
  }

  Tensor move(const Tensor& source, std::span<const Range> from, std::span<const Range> to) const {
    Tensor target = owner_.device_.empty(to.back().end, source.cols());
    std::vector<Parcel> sends;
    std::vector<Parcel> receives;
    for (int64_t peer = 0; peer < owner_.team_.size(); ++peer) {
      sends.push_back({owner_.team_.rank_at(peer), source.slice(from[peer])});
      receives.push_back({owner_.team_.rank_at(peer), target.slice(to[peer])});
    }
    owner_.courier_.exchange(sends, receives);
    return target;
  }

  ExpertTeam& owner_;
  std::vector<Range> sent_;  // by peer
  std::vector<Range> received_;
  std::vector<int32_t> arrival_row_;  // by working row
  std::vector<int32_t> working_row_;  // by arrival row
};

std::shared_ptr<const Journey> ExpertTeam::plan(const Assignment& assignment) {
  return std::make_shared<const Trip>(*this, assignment);
}

}  // namespace zerodrift
