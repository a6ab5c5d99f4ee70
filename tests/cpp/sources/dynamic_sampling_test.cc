// Which prompts make up a batch, and which groups dynamic sampling keeps of those that it draws.
#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "api/inspect.h"
#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

using testing::HasSubstr;

TEST(Prompts, ThatAreTooLongAreSkippedAndCountedAndTheRestMustFillABatch) {
  Job job;
  job.options.max_prompt_length = 5;
  job.train();
  EXPECT_THAT(job.notices, HasSubstr("2 of 5 prompts are longer than max_prompt_length"));
  EXPECT_EQ(job.column("rollouts.jsonl", "row").get<std::set<int64_t>>(),
            (std::set<int64_t>{0, 2, 3}));
  job.options.prompts_per_step = 4;
  expect_error([&] { job.train(); }, {"4 prompts", "has 3 within max_prompt_length, and 2 longer"});
  job.options.max_prompt_length.reset();
  job.options.prompts_per_step = 6;
  expect_error([&] { job.train(); }, {"6 prompts", "has 5"});
}

// One step, whose tries take the rows 0 and 1, 2 and 3, and so on.
class Refilling : public testing::Test {
 protected:
  Refilling() {
    job_.options.max_steps = 1;
    job_.options.dynamic_sampling = true;
    job_.options.shuffle_dataset = false;
    job_.dataset = tiny_dataset({5, 9, 3, 1, 7, 2, 4, 6});
  }

  // Only in these rows do the rewards differ.
  void reward_rows(const std::set<int64_t>& rows) {
    job_.callbacks.reward = [this, rows](const Rollout& rollout, int64_t) {
      tries_.push_back(rollout);
      Scores scores{.rewards = {{"rank"}},
                    .metrics = {{"try", static_cast<double>(tries_.size())}}};
      for (const Group& group : rollout.groups) {
        for (int64_t c = 0; c < 3; ++c) {
          scores.rewards[0].values.emplace_back(10 * group.row +
                                                (rows.contains(group.row) ? c : 0));
          scores.notes.push_back(Json{{"noted", group.row}}.dump());
        }
      }
      return scores;
    };
  }

  std::string logged(const char* field) const {
    return job_.column("rollouts.jsonl", field).dump();
  }
  Json metric(const char* name) const { return job_.column("metrics.jsonl", name)[0]; }

  Job job_;
  std::vector<Rollout> tries_;
};

TEST_F(Refilling, KeepsTheFirstGroupsWhoseRewardsDifferWithTheirOwnRewardsAndNotes) {
  reward_rows({1, 4, 5, 6});
  job_.train();
  ASSERT_EQ(tries_.size(), 3);
  EXPECT_EQ(logged("row"), "[1,1,1,4,4,4]");
  EXPECT_EQ(logged("noted"), "[1,1,1,4,4,4]");
  EXPECT_EQ(logged("reward"), "[10.0,11.0,12.0,40.0,41.0,42.0]");
  EXPECT_EQ(job_.lines("rollouts.jsonl")[5]["completion_ids"],
            Json(tries_[2].groups[0].completions[2].tokens));
  EXPECT_EQ(metric("dynamic_sampling/tries"), 3);
  EXPECT_EQ(metric("dynamic_sampling/discarded"), 4);
  EXPECT_EQ(metric("frac_reward_zero_std"), 0);
  EXPECT_EQ(metric("try"), 2);
  EXPECT_THAT(job_.notices, testing::Not(HasSubstr("dynamic_sampling_tries")));
}

TEST_F(Refilling, StopsAtTheLimitOfTriesAndFillsTheBatchWithTheFirstOtherGroups) {
  job_.options.dynamic_sampling_tries = 2;
  reward_rows({3, 4, 5});
  job_.train();
  EXPECT_EQ(tries_.size(), 2);
  EXPECT_EQ(logged("row"), "[0,0,0,3,3,3]");
  EXPECT_THAT(job_.notices, HasSubstr("used up dynamic_sampling_tries"));
  EXPECT_EQ(verify_run({job_.folder.path()}), 1);
}

TEST_F(Refilling, ChangesNothingIfEveryGroupsRewardsDiffer) {
  job_.options.max_steps = 3;
  job_.options.shuffle_dataset = true;
  Job plain(job_.options);
  plain.options.dynamic_sampling = false;
  plain.dataset = job_.dataset;
  EXPECT_EQ(job_.train().weights_digest, plain.train().weights_digest);
}

TEST_F(Refilling, ShowsSelectPromptsItsEarlierTriesAndSamplesARowAnewEachTime) {
  job_.options.max_steps = 2;
  job_.options.dynamic_sampling_tries = 3;
  reward_rows({7});
  std::string shown;
  job_.callbacks.hooks.select_prompts.call = [&](int64_t step, int64_t, auto history) {
    shown += fmt::format("{}:", step);
    for (const ScoredGroup& group : history) shown += fmt::format(" {}", group.row);
    shown += "\n";
    return std::vector<int64_t>{0, history.size() == 2 || step == 1 ? 7 : 1 + std::ssize(history)};
  };
  job_.train();
  // Of a finished batch, the groups that were kept come first.
  EXPECT_EQ(shown, "0:\n0: 0 1\n0: 0 1 0 7\n1: 0 7 1 0 0 5\n1: 0 7 1 0 0 5 0 7\n");
  EXPECT_FALSE(tries_[0].groups[0] == tries_[1].groups[0]);
}

TEST_F(Refilling, RefusesRewardsWhoseNamesChangeBetweenTries) {
  job_.callbacks.reward = [](const Rollout& rollout, int64_t) {
    return Scores{
        {{std::to_string(rollout.groups[0].row), std::vector<std::optional<double>>(6, 1.0)}}};
  };
  expect_error<RunError>([&] { job_.train(); }, {"other rewards in a later try"});
}

}  // namespace
}  // namespace zerodrift::test
