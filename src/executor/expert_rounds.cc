#include "executor/expert_rounds.h"

#include <algorithm>

#include "plan/rank_layout.h"

namespace zerodrift {
namespace {

// Each receiver has a queue of all the rows that are due to it, and a round takes its next ones.
class Queues {
 public:
  explicit Queues(std::span<const ExpertLoad> loads) : loads_(loads) {
    for (const ExpertLoad& load : loads) {
      std::vector<int64_t>& starts = starts_.emplace_back(1);
      for (const int32_t rows : load.rows) starts.push_back(starts.back() + rows);
    }
  }

  int64_t team() const { return std::ssize(loads_); }
  const ExpertLoad& load(int64_t sender) const { return loads_[sender]; }
  Range experts_of(int64_t receiver) const {
    return RankLayout::experts_of(receiver, team(), std::ssize(loads_[0].rows));
  }
  // This and rows_in_round() give a range of the sender's rows, which are sorted by expert.
  Range rows_for(int64_t sender, Range experts) const {
    return {starts_[sender][experts.begin], starts_[sender][experts.end]};
  }
  Range rows_in_round(int64_t round, int64_t sender, int64_t receiver) const {
    const Range rows = rows_for(sender, experts_of(receiver));
    const auto taken_before = [&, ahead = queued(sender, receiver)](int64_t next) {
      return std::clamp<int64_t>(next * loads_[receiver].capacity - ahead, 0, rows.size());
    };
    return {rows.end - taken_before(round + 1), rows.end - taken_before(round)};
  }
  int64_t rounds() const {
    int64_t most = 1;
    for (int64_t receiver = 0; receiver < team(); ++receiver) {
      most = std::max(most, ceil_div(queued(team(), receiver), loads_[receiver].capacity));
    }
    return most;
  }

 private:
  // The rows of the first `senders`.
  int64_t queued(int64_t senders, int64_t receiver) const {
    const Range experts = experts_of(receiver);
    int64_t rows = 0;
    for (int64_t sender = 0; sender < senders; ++sender) rows += rows_for(sender, experts).size();
    return rows;
  }

  std::span<const ExpertLoad> loads_;
  std::vector<std::vector<int64_t>> starts_;  // by sender, then expert, with one for the end
};

ExpertRound plan_round(const Queues& queues, int64_t index, int64_t position) {
  ExpertRound round;
  std::vector<Range> coming;  // by sender, of its own sorted rows
  int64_t arrivals = 0;
  for (int64_t peer = 0; peer < queues.team(); ++peer) {
    round.sent.push_back(queues.rows_in_round(index, position, peer));
    coming.push_back(queues.rows_in_round(index, peer, position));
    round.received.push_back(Range{0, coming.back().size()}.shifted(arrivals));
    arrivals = round.received.back().end;
  }

  round.working_row.resize(arrivals);
  std::vector<Segment> segments;
  const Range experts = queues.experts_of(position);
  for (int64_t expert = experts.begin; expert < experts.end; ++expert) {
    Segment segment{static_cast<int32_t>(expert), Range().shifted(std::ssize(round.arrival_row))};
    for (int64_t peer = 0; peer < queues.team(); ++peer) {
      const ExpertLoad& load = queues.load(peer);
      const Range all = queues.rows_for(peer, {expert, expert + 1});
      // A sender with no rows for the expert may still close its pack, and does so in round 0.
      const Range rows = all.empty() ? all : all.within(coming[peer]);
      if (all.empty() ? index > 0 : rows.empty()) continue;
      if (load.in_pack) {
        segment.runs.push_back({Range{0, rows.size()}.shifted(segment.rows.size()),
                                load.closes_pack && rows.begin == all.begin, load.pack});
      }
      const Range arriving = rows.shifted(round.received[peer].begin - coming[peer].begin);
      for (int64_t row = arriving.begin; row < arriving.end; ++row) {
        round.working_row[row] = static_cast<int32_t>(segment.rows.end++);
        round.arrival_row.push_back(static_cast<int32_t>(row));
      }
    }
    segments.push_back(std::move(segment));
  }
  round.segments = std::make_shared<const std::vector<Segment>>(std::move(segments));
  return round;
}

}  // namespace

std::vector<ExpertRound> plan_expert_rounds(std::span<const ExpertLoad> loads, int64_t position) {
  const Queues queues(loads);
  std::vector<ExpertRound> rounds(queues.rounds());
  for (int64_t i = 0; i < std::ssize(rounds); ++i) rounds[i] = plan_round(queues, i, position);
  return rounds;
}

}  // namespace zerodrift
