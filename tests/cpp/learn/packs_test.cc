// Where packs are cut, what their examples see of each other, and the supervised losses.
#include <gmock/gmock.h>

#include <algorithm>

#include "base/scalar_math.h"
#include "learn/losses/supervised.h"
#include "sources/examples/example_source.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

std::vector<TrajectoryGroup> groups_from(const std::vector<Example>& examples) {
  std::vector<TrajectoryGroup> groups;
  for (const Example& example : examples) groups.push_back(to_group(example, std::ssize(groups)));
  return groups;
}

Example all_labels(const Tokens& tokens) { return {tokens, std::vector(tokens.size(), true)}; }

class Packs : public testing::Test {
 protected:
  Learned learn(const std::vector<Example>& examples) const {
    return rig_.learn_trajectories({groups_from(examples)});
  }

  std::vector<float> embedding_gradient(const Learned& learned, int64_t token) const {
    const int64_t hidden = rig_.model.spec().hidden;
    const auto row = learned.gradients[rig_.model.embedding()].begin() + token * hidden;
    return {row, row + hidden};
  }

  Rig rig_{tiny_model("qwen3_moe"), supervised_options()};
};

TEST_F(Packs, CloseOnceTheyHoldPackTokensRowsWhateverTheLimits) {
  // An example's last token has no row.
  const auto groups = groups_from(tiny_examples({5, 7, 4, 7, 41, 2, 3}).examples);
  const SupervisedLoss loss(rig_.options, rig_.model.spec(), groups);
  for (const WorkLimits& limits : {kRoomy, WorkLimits()}) {
    std::vector<Pack> packs;
    for (const MicroBatchPlan& plan : plan_update(groups, loss, rig_.model.spec(), limits, 10)) {
      packs.insert(packs.end(), plan.packs.begin(), plan.packs.end());
    }
    EXPECT_EQ(packs, (std::vector<Pack>{{0, 1}, {2, 3, 4}, {5, 6}}));
  }
}

TEST_F(Packs, RowsOfThreeAndFiveTokensSeeNothingOfEachOtherAndNoLabelCrossesTheSeam) {
  const std::vector<Example> rows = {all_labels({10, 11, 12}), all_labels({20, 21, 22, 23, 24})};
  const Learned apart = learn(rows);
  rig_.options.pack_tokens = 8;
  rig_.limits.merged_packs = 1;
  const Learned packed = learn(rows);
  ASSERT_EQ(packed.backward.work.micro_batches, 1);
  EXPECT_EQ(packed.backward.trained_tokens, 2 + 4);
  for (size_t row = 0; row < 2; ++row) {
    EXPECT_TRUE(packed.backward.scores[row] == learn({rows[row]}).backward.scores[0]) << row;
    // No token occurs twice, so each has the gradient of one position.
    for (const int32_t token : rows[row].tokens) {
      const std::vector<float> gradient = embedding_gradient(packed, token);
      EXPECT_EQ(gradient, embedding_gradient(apart, token)) << token;
      const bool predicts = token != rows[row].tokens.back();
      EXPECT_EQ(std::ranges::count(gradient, 0.0F) < std::ssize(gradient), predicts) << token;
    }
  }
}

TEST_F(Packs, ChangeAGradientOnlyByRounding) {
  const std::vector<Example> examples = tiny_examples().examples;
  const Learned apart = learn(examples);
  rig_.options.pack_tokens = 50;
  const Learned packed = learn(examples);
  EXPECT_NE(packed.gradients, apart.gradients);
  for (size_t id = 0; id < apart.gradients.size(); ++id) {
    EXPECT_THAT(packed.gradients[id],
                testing::Pointwise(testing::FloatNear(1e-6F), apart.gradients[id]));
  }
}

TEST_F(Packs, PoolTheBalanceLossOverTheirExamples) {
  rig_.options.router_aux_loss_coef = 0.5;
  const auto balance = [&](const std::vector<Example>& examples) {
    return learn(examples).backward.metrics.at("aux_loss");
  };
  const Example a = all_labels({10, 11, 12});
  const Example b = all_labels({20, 21, 22, 23, 24});
  const Example c = all_labels({30, 31});
  const double apart = balance({a, b});
  EXPECT_EQ(apart, (balance({a}) + balance({b})) / 2);
  rig_.options.pack_tokens = 8;
  EXPECT_NE(balance({a, b}), apart);
  EXPECT_EQ(balance({a, b, c}), (balance({a, b}) + balance({c})) / 2);

  // Two copies of a pack have half its weight each, so the routers' gradient is as with one.
  const ParameterId router = rig_.id_of("model.layers.1.mlp.gate.weight");
  EXPECT_EQ(learn({a, b, a, b}).gradients[router], learn({a, b}).gradients[router]);
}

// On-policy, dapo's gradient is that of the mean over tokens of -advantage x log-prob.
TEST(SupervisedLosses, AreDapoWithAdvantagesOfOneOrOfTheLabelsProbability) {
  Rig rig(tiny_model("llama"), supervised_options());
  TrainingBatch batch{groups_from(tiny_examples().examples)};
  const Learned nll = rig.learn_trajectories(batch);
  rig.options.loss_type = "dft";
  const Learned dft = rig.learn_trajectories(batch);
  EXPECT_NE(nll.gradients, dft.gradients);

  rig.options.loss_type = "dapo";
  batch.advantages.assign(batch.groups.size(), {1});
  EXPECT_EQ(rig.learn_trajectories(batch).gradients, nll.gradients);
  for (const GroupScores& group : nll.backward.scores) {
    std::vector<double>& advantages = batch.token_advantages.emplace_back(1)[0];
    for (const TokenScore& score : group[0]) advantages.push_back(math::exp(double{score.logprob}));
  }
  EXPECT_EQ(rig.learn_trajectories(batch).gradients, dft.gradients);
}

TEST(SupervisedLosses, AverageOverTheLabelsAloneAndCountTheLikeliestTokensAsRight) {
  Options greedy = tiny_options();
  greedy.temperature = 0;
  greedy.ignore_eos = true;
  greedy.max_completion_length = 5;
  Rig rig(tiny_model("llama"), greedy);
  Tokens tokens = rig.sample({{7}}).groups[0].completions[0].tokens;
  tokens.insert(tokens.begin(), 7);
  tokens[5] = (tokens[5] + 1) % kTinyVocabulary;

  rig.options = supervised_options();
  const Example example{tokens, {true, true, false, true, true, true}};
  const BackwardResult result = rig.learn_trajectories({groups_from({example})}).backward;
  EXPECT_EQ(result.metrics.at("mean_token_accuracy"), 0.75);
  const auto scores = rig.score_trajectories(groups_from({all_labels(tokens)}))[0][0];
  double sum = 0;
  for (const int t : {0, 2, 3, 4}) sum -= scores[t].logprob;
  EXPECT_EQ(result.metrics.at("loss"), sum / 4);
}

TEST(TokenAdvantages, UnderASequenceRatioActAsTheirMean) {
  Rig rig(tiny_model("llama"));
  const std::vector<TrajectoryGroup> groups = groups_from({all_labels({5, 6, 7, 8, 9})});
  const TrainingBatch by_token{
      .groups = groups, .advantages = {{0.5}}, .token_advantages = {{{2, 0, -1, 1}}}};
  EXPECT_NE(rig.learn_trajectories(by_token).gradients,
            rig.learn_trajectories({groups, {{0.5}}}).gradients);
  rig.options.importance_sampling_level = "sequence";
  EXPECT_EQ(rig.learn_trajectories(by_token).gradients,
            rig.learn_trajectories({groups, {{0.5}}}).gradients);
}

}  // namespace
}  // namespace zerodrift::test
