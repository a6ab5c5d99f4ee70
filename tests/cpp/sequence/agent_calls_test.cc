#include "sequence/agent_calls.h"

#include <gtest/gtest.h>

#include "sequence/serialise.h"
#include "support/dice.h"

namespace zerodrift::test {
namespace {

AgentCall answered(Tokens prompt, const Tokens& reply, int64_t seed = 0) {
  AgentCall call{std::move(prompt), seed, {.finished = true}, std::ssize(reply)};
  for (const int32_t token : reply) call.reply.append_sampled(token, -1, -2);
  return call;
}

// Each goes on from an earlier one, with all of its reply or with only a part of its prompt.
std::vector<AgentCall> random_calls(Dice& dice) {
  std::vector<AgentCall> calls;
  for (int64_t i = dice.between(1, 9); i > 0; --i) {
    Tokens prompt;
    if (!calls.empty()) {
      const AgentCall& earlier = calls[dice.between(0, std::ssize(calls) - 1)];
      prompt = earlier.prompt;
      prompt.insert(prompt.end(), earlier.reply.tokens.begin(), earlier.reply.tokens.end());
      if (dice.pick({false, false, true})) prompt.resize(dice.between(0, std::ssize(prompt)));
    }
    for (const int32_t token : dice.indices(dice.between(prompt.empty() ? 1 : 0, 3), 3)) {
      prompt.push_back(token);
    }
    calls.push_back(answered(prompt, dice.indices(dice.between(1, 3), 3), i));
  }
  return calls;
}

TEST(AgentCalls, ThatExtendEachOtherJoinAndARewrittenHistoryBeginsAnew) {
  const Trajectory episode =
      join_calls({answered({1, 2, 9, 9, 9, 9}, {6}, 12), answered({1, 2, 3, 4, 5}, {7, 8}, 11),
                  answered({1, 2}, {3, 4}, 10)});
  EXPECT_EQ(episode.own_prompt, (Tokens{1, 2}));
  EXPECT_EQ(episode.tokens, (Tokens{3, 4, 5, 7, 8}));
  EXPECT_EQ(episode.targets(), (std::vector<int64_t>{0, 1, 3, 4}));
  EXPECT_EQ(episode.requests, (std::vector<RecordedRequest>{{0, 2, 10}, {3, 5, 11}}));
  ASSERT_EQ(episode.later.size(), 1);
  EXPECT_EQ(episode.later[0].own_prompt, (Tokens{1, 2, 9, 9, 9, 9}));
  EXPECT_EQ(episode.later[0].tokens, Tokens{6});
}

TEST(AgentCalls, InAnyOrderTrainEachSampledTokenOnceAfterItsOwnPrompt) {
  for (int64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const std::vector<AgentCall> calls = random_calls(dice);
    std::vector<AgentCall> shuffled;
    for (const int32_t i : dice.permutation(std::ssize(calls))) shuffled.push_back(calls[i]);
    const Trajectory episode = join_calls(calls);
    EXPECT_TRUE(join_calls(shuffled) == episode);

    TrajectoryGroup group{0, {}, {episode, join_calls({}), join_calls(random_calls(dice))}};
    const LearnerGroups learned({&group, 1});
    EXPECT_EQ(count_sampled_tokens(learned.groups), count_sampled_tokens({&group, 1}));
    std::vector<AgentCall> found;
    for (size_t g = 0; g < learned.groups.size(); ++g) {
      const TrajectoryGroup& one = learned.groups[g];
      EXPECT_FALSE(one.prompt.empty());
      EXPECT_LE(one.trajectories.size(), 3);
      for (size_t c = 0; c < one.trajectories.size(); ++c) {
        if (learned.origins[g][c].completion != 0) continue;
        for (const AgentCall& call : calls_of(one, one.trajectories[c])) found.push_back(call);
      }
    }
    ASSERT_EQ(found.size(), calls.size());
    for (const AgentCall& call : found) {
      const AgentCall& made = *std::ranges::find(calls, call.seed, &AgentCall::seed);
      EXPECT_EQ(call.prompt, made.prompt);
      EXPECT_EQ(call.length, made.length);
    }
    EXPECT_TRUE(Json(group).get<TrajectoryGroup>() == group);
  }
}

}  // namespace
}  // namespace zerodrift::test
