#include "executor/expert_rounds.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>

#include "support/dice.h"

namespace zerodrift::test {
namespace {

std::vector<ExpertLoad> random_loads(Dice& dice) {
  std::vector<ExpertLoad> loads(dice.between(2, 5));
  const int64_t experts = std::ssize(loads) + dice.between(0, 4);
  const int64_t favourite = dice.between(0, experts);
  for (int32_t rank = 0; rank < std::ssize(loads); ++rank) {
    loads[rank] = {dice.indices(experts, dice.pick({1, 3, 9})), dice.between(1, 20), true,
                   dice.flip(), rank};
    if (favourite < experts)
      loads[rank].rows[favourite] += static_cast<int32_t>(dice.between(0, 40));
  }
  return loads;
}

// What the gradient of one expert's weights sees of one sender's rows.
struct Seen {
  std::vector<int64_t> rows;  // in the order of the sum
  int closings = 0;
};

// Follows each working row of the receiver back to its place among its sender's sorted rows.
void follow(const std::vector<std::vector<ExpertRound>>& plans, size_t receiver, size_t index,
            std::map<std::pair<int32_t, int32_t>, Seen>& seen) {
  const ExpertRound& round = plans[receiver][index];
  for (const Segment& segment : *round.segments) {
    for (const RowRun& run : segment.runs) {
      const Range sent = plans[run.pack][index].sent[receiver];
      const Range received = round.received[run.pack];
      EXPECT_EQ(sent.size(), received.size());
      Seen& own = seen[{segment.expert, run.pack}];
      EXPECT_EQ(own.closings, 0);
      own.closings += run.closes_pack ? 1 : 0;
      for (int64_t row = run.rows.end - 1; row >= run.rows.begin; --row) {
        const int32_t arrival = round.arrival_row[segment.rows.begin + row];
        EXPECT_EQ(round.working_row[arrival], segment.rows.begin + row);
        own.rows.push_back(sent.begin + arrival - received.begin);
      }
    }
  }
}

TEST(ExpertRounds, BringEveryRowToItsExpertOnceLastFirstAndWithinCapacity) {
  size_t most_rounds = 0;
  for (int64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const std::vector<ExpertLoad> loads = random_loads(dice);
    std::vector<std::vector<ExpertRound>> plans;
    for (int64_t rank = 0; rank < std::ssize(loads); ++rank) {
      plans.push_back(plan_expert_rounds(loads, rank));
      ASSERT_EQ(plans.back().size(), plans.front().size());
    }
    most_rounds = std::max(most_rounds, plans[0].size());
    std::map<std::pair<int32_t, int32_t>, Seen> seen;  // by expert, then sender
    for (size_t rank = 0; rank < loads.size(); ++rank) {
      for (size_t index = 0; index < plans[0].size(); ++index) {
        EXPECT_LE(std::ssize(plans[rank][index].arrival_row), loads[rank].capacity);
        follow(plans, rank, index, seen);
      }
    }
    for (const ExpertLoad& load : loads) {
      int64_t first = 0;
      for (int32_t expert = 0; expert < std::ssize(load.rows); ++expert) {
        std::vector<int64_t> last_first(load.rows[expert]);
        std::iota(last_first.rbegin(), last_first.rend(), first);
        first += load.rows[expert];
        const Seen& own = seen[{expert, load.pack}];
        EXPECT_EQ(own.rows, last_first);
        EXPECT_EQ(own.closings, load.closes_pack ? 1 : 0);
      }
    }
  }
  EXPECT_GT(most_rounds, 10);
}

}  // namespace
}  // namespace zerodrift::test
