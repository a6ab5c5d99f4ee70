#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <set>

#include "sources/data_order.h"
#include "sources/rollouts/pipeline.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

void expect_rates(const RunLength& length, const std::string& type, double warmup,
                  const std::vector<double>& expected) {
  const Options options{.learning_rate = 1, .lr_scheduler_type = type, .warmup_steps = warmup};
  for (int64_t step = 0; step < std::ssize(expected); ++step) {
    EXPECT_NEAR(length.learning_rate(options, step), expected[step], 1e-15) << type << step;
  }
}

TEST(LearningRate, FollowsEachSchedule) {
  const RunLength five({{0, 5}});
  expect_rates(five, "linear", 0, {1, 0.8, 0.6, 0.4, 0.2});
  expect_rates(five, "linear", 1, {0, 1, 0.75, 0.5, 0.25});
  expect_rates(five, "cosine", 2, {0, 0.5, 1, 0.75, 0.25});
  expect_rates(five, "constant", 2, {1, 1, 1, 1, 1});
  expect_rates(five, "constant_with_warmup", 0.3, {0, 0.5, 1, 1, 1});
  expect_rates(five, "inverse_sqrt", 1, {0, 1, std::sqrt(0.5), std::sqrt(1. / 3), 0.5});
  expect_rates(five, "linear", 10, {0, 0.1, 0.2, 0.3, 0.4});
}

TEST(LearningRate, FollowsALongerRunOnlyFromWhereItWasExtended) {
  expect_rates(RunLength({{0, 4}, {2, 8}}), "linear", 0, {1, 0.75, 0.75, 0.625});
}

TEST(RunLength, ComesFromMaxStepsOrElseFromEpochsRoundedUp) {
  EXPECT_EQ(planned_steps({.max_steps = 4}, 7), 4);
  EXPECT_EQ(planned_steps({.num_train_epochs = 1.5}, 7), 11);
}

TEST(RolloutSchedule, GoesThroughABatchsSlicesInTurn) {
  const RolloutSchedule schedule(
      {.prompts_per_step = 3, .rollout_slices = 2, .rollout_interval = 4, .rollout_ahead = 1});
  EXPECT_EQ(schedule.max_lag, 7);
  for (int64_t step = 0; step < 9; ++step) {
    EXPECT_EQ(schedule.batch_of(step), step / 4);
    EXPECT_EQ(schedule.groups_of(step), (step % 2 == 0 ? Range{0, 3} : Range{3, 6}));
  }
}

TEST(RolloutSchedule, RefusesOptionsThatDoNotFitTogether) {
  expect_error([] { RolloutSchedule({.rollout_slices = 2, .rollout_interval = 3}); }, {"multiple"});
  expect_error([] { RolloutSchedule({.rollout_ahead = 2, .rollout_max_policy_lag = 1}); },
               {"rollout_max_policy_lag is 1", "at least 2"});
}

std::vector<int64_t> rows_up_to(int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<int64_t> epoch_of(DataOrder& order, int64_t epoch, int64_t attempt = 0) {
  std::vector<int64_t> rows;
  for (int64_t batch = 0; batch < order.batches_per_epoch(); ++batch) {
    std::ranges::copy(order.batch(epoch * order.batches_per_epoch() + batch, attempt),
                      std::back_inserter(rows));
  }
  return rows;
}

TEST(DataOrder, VisitsARowOnceAnEpochInANewOrder) {
  std::vector<int64_t> rows = rows_up_to(24);
  std::erase(rows, 5);
  DataOrder order(rows, {.prompts_per_step = 4});
  ASSERT_EQ(order.batches_per_epoch(), 5);
  const std::vector<int64_t> second = epoch_of(order, 1);
  EXPECT_EQ(std::set(second.begin(), second.end()).size(), 20);
  EXPECT_EQ(std::ranges::count(second, 5), 0);
  EXPECT_NE(epoch_of(order, 0), second);
  EXPECT_NE(epoch_of(order, 1, 1), second);
  EXPECT_EQ(epoch_of(order, 1), second);
}

TEST(DataOrder, KeepsASupervisedEpochsLastRows) {
  DataOrder order(rows_up_to(10), {.prompts_per_step = 4, .loss_type = "nll"});
  EXPECT_EQ(order.batch(2).size(), 2);
  EXPECT_TRUE(std::ranges::is_permutation(epoch_of(order, 3), rows_up_to(10)));
}

TEST(DataOrder, TriesAgainWithTheNextRowsIfItDoesNotShuffle) {
  DataOrder order(rows_up_to(6), {.shuffle_dataset = false, .prompts_per_step = 2});
  EXPECT_EQ(epoch_of(order, 0, 1), (std::vector<int64_t>{2, 3, 4, 5, 0, 1}));
}

}  // namespace
}  // namespace zerodrift::test
