#include <cmath>

#include "learn/adamw.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/fixed_model.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

// Under two equal logits, a completion of zeros adds -advantage * weight / 2 a token to the first
// logit's gradient.
Completion zeros(size_t length, bool finished = true, std::optional<float> log_ratio = {}) {
  Completion completion{Tokens(length, 0), {}, finished};
  if (log_ratio) completion.logprobs.assign(length, std::log(0.5F) - *log_ratio);
  return completion;
}

Group group_of(std::vector<Completion> completions) { return {0, {1}, std::move(completions)}; }

class Objective : public testing::Test {
 protected:
  FixedRig rig_{{0, 0}};
};

TEST_F(Objective, NormalisersCountTheWholeUpdateInAnyNumberOfMicroBatches) {
  std::vector<Group> groups;
  for (const size_t length : {1, 3, 7, 21}) groups.push_back(group_of({zeros(length)}));
  const std::vector<std::vector<double>> advantages = {{8}, {4}, {2}, {1}};
  constexpr double kSum = 8 * 1 + 4 * 3 + 2 * 7 + 21;
  rig_.options.max_completion_length = 64;
  for (const auto& [type, loss] :
       {std::pair("dapo", -kSum / 32), {"grpo", -15.0 / 4}, {"dr_grpo", -kSum / (4 * 64)}}) {
    SCOPED_TRACE(type);
    rig_.options.loss_type = type;
    rig_.limits = kRoomy;
    const Learned whole = rig_.learn(groups, advantages);
    EXPECT_NEAR(whole.backward.metrics.at("loss"), loss, 1e-14);
    EXPECT_FLOAT_EQ(rig_.logit_gradient(whole, 0), static_cast<float>(loss / 2));
    for (const int64_t merged : {2, 1}) {
      rig_.limits.merged_packs = merged;
      const Learned split = rig_.learn(groups, advantages);
      EXPECT_EQ(split.backward.work.micro_batches, 4 / merged);
      EXPECT_EQ(split.gradients, whole.gradients);
    }
  }
}

TEST_F(Objective, MaskedTruncationsLeaveTheNormaliser) {
  rig_.options.mask_truncated_completions = true;
  const Learned learned = rig_.learn({group_of({zeros(4), zeros(16, false)})}, {{1, -1}});
  EXPECT_EQ(learned.backward.trained_tokens, 4);
  EXPECT_EQ(learned.backward.metrics.at("loss"), -1);
  EXPECT_EQ(rig_.logit_gradient(learned, 0), -0.5);
}

TEST_F(Objective, AHugeLogRatioChangesNothingWhereItIsMasked) {
  rig_.options.mask_truncated_completions = true;
  const Learned plain = rig_.learn({group_of({zeros(4), zeros(2, false)})}, {{1, -1}});
  const Learned huge = rig_.learn({group_of({zeros(4), zeros(2, false, 200)})}, {{1, -1}});
  EXPECT_EQ(huge.gradients, plain.gradients);
  EXPECT_EQ(huge.backward.metrics.values(), plain.backward.metrics.values());
}

TEST_F(Objective, AHugeLogRatioIsClampedWhereItIsActive) {
  const Learned learned = rig_.learn({group_of({zeros(1), zeros(1, true, 200)})}, {{1, -1}});
  EXPECT_DOUBLE_EQ(learned.backward.metrics.at("loss"), (std::exp(20.0) - 1) / 2);
  EXPECT_EQ(rig_.logit_gradient(learned, 0), -0.25);
}

TEST_F(Objective, ClippingStopsOnlyTheGradientsThatPushFurtherOut) {
  rig_.options.epsilon_high = 0.3;
  for (const auto& [ratio, advantage, clipped] : {std::tuple(1.25F, 1.0, false),
                                                  {1.35F, 1.0, true},
                                                  {1.35F, -1.0, false},
                                                  {0.75F, -1.0, true},
                                                  {0.75F, 1.0, false}}) {
    const Learned learned =
        rig_.learn({group_of({zeros(1, true, std::log(ratio))})}, {{advantage}});
    EXPECT_EQ(learned.backward.metrics.at("clip_ratio/region_mean"), clipped ? 1 : 0);
    EXPECT_NEAR(rig_.logit_gradient(learned, 0), clipped ? 0 : -advantage * ratio / 2, 1e-6);
  }
}

TEST_F(Objective, RatiosHaveTheirTrueExtremesBesideAFullyMaskedMicroBatch) {
  rig_.options.mask_truncated_completions = true;
  rig_.limits.merged_packs = 1;
  const Metrics metrics = rig_.learn({group_of({zeros(2, true, -1)}), group_of({zeros(3, false)}),
                                      group_of({zeros(2, true, -2)})},
                                     {{1}, {1}, {1}})
                              .backward.metrics;
  EXPECT_NEAR(metrics.at("ratio/min"), std::exp(-2), 1e-6);
  EXPECT_NEAR(metrics.at("ratio/max"), std::exp(-1), 1e-6);
}

// Two turns with a tool's result between them, beside a completion of one turn.
TEST_F(Objective, FedTokensCountInNeitherTheLossNorItsDivisor) {
  const Trajectory turns{.tokens = {0, 0, 1, 1, 1, 0}, .finished = true, .fed = {{2, 5}}};
  for (const char* level : {"token", "sequence"}) {
    rig_.options.importance_sampling_level = level;
    for (const auto& [type, loss] : {std::pair("dapo", -(3.0 * 2 + 1) / 4), {"grpo", -1.5}}) {
      rig_.options.loss_type = type;
      const Learned learned =
          rig_.learn_trajectories({{{0, {1}, {turns, {{0}, {}, true}}}}, {{2, 1}}});
      EXPECT_EQ(learned.backward.trained_tokens, 4);
      EXPECT_DOUBLE_EQ(learned.backward.metrics.at("loss"), loss);
      EXPECT_FLOAT_EQ(rig_.logit_gradient(learned, 0), static_cast<float>(loss / 2));
    }
  }
}

TEST(Tokens, ThatAreFedAreAttendedToAndGiveOneGradientHoweverTheRowsAreCut) {
  Rig rig(tiny_model("mixtral"));
  Dice dice(3);
  TrainingBatch batch{{{0, dice.indices(70, kTinyVocabulary)}}, {{1, -1}}};
  std::vector<Trajectory>& trajectories = batch.groups[0].trajectories;
  trajectories = {{.tokens = dice.indices(100, kTinyVocabulary), .fed = {{3, 70}, {80, 81}}},
                  {.tokens = dice.indices(40, kTinyVocabulary), .fed = {{30, 40}}}};
  const Learned whole = rig.learn_trajectories(batch);
  rig.limits = {.head_rows = 7};
  EXPECT_EQ(rig.learn_trajectories(batch).gradients, whole.gradients);

  const std::vector<TokenScore> fed = whole.backward.scores[0][0];
  trajectories[0].fed.clear();
  const std::vector<TokenScore> all = rig.score_trajectories(batch.groups)[0][0];
  EXPECT_TRUE(fed[70] == all[70] && fed[99] == all[99]);
  EXPECT_TRUE(fed[69] == TokenScore() && all[69] != TokenScore());
}

TEST(Tokens, AreAllTrainedWhenPaddingIsTheEosAndThePromptHoldsOne) {
  const Rig rig(tiny_model("mistral", R"({"pad_token_id": 2})"));
  const Group group{0, {5, kTinyEos, 6}, {{{7, kTinyEos}}, {{8, 9, 10, 11, kTinyEos}}}};
  const BackwardResult backward = rig.learn({group}, {{1, -1}}).backward;
  EXPECT_EQ(backward.trained_tokens, 7);
  EXPECT_DOUBLE_EQ(backward.metrics.at("loss"), (5.0 - 2) / 7);
}

TEST(TiedEmbedding, TakesTheGradientsOfBothItsUses) {
  const Rig tied(tiny_model("llama"));
  Rig untied(tiny_model("llama", R"({"tie_word_embeddings": false})"));
  untied.edit([](WeightEditor& editor) {
    std::ranges::copy(editor.tensor("model.embed_tokens.weight"),
                      editor.tensor("lm_head.weight").begin());
  });
  const std::vector<Group> groups = tied.sample({{3, 4}, {5}}).groups;
  const std::vector<std::vector<double>> advantages = {{1, 0, -1}, {2, -1, -1}};
  const auto apart = untied.learn(groups, advantages).gradients;
  std::vector<float> sum = apart[untied.model.head()];
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += apart[untied.model.embedding()][i];
  EXPECT_NE(sum, apart[untied.model.head()]);
  EXPECT_EQ(tied.learn(groups, advantages).gradients[tied.model.head()], sum);
}

TEST(EveryCompletionMasked, MovesNothingKeepsTheMetricsValidAndSaysWhy) {
  Job job;
  job.options.ignore_eos = job.options.mask_truncated_completions = true;
  job.options.weight_decay = 0;
  EXPECT_EQ(job.train().weights_digest, Policy(job.model).weights_digest());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, R"("loss":0.0,)", job.record());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "mask_truncated_completions", job.notices);
}

// Updates under one gradient value for every weight.
struct ConstantGradient {
  explicit ConstantGradient(Rig& trained) : rig(trained) {}

  void step(float value) {
    for (const Tensor& total : gradients.totals()) {
      rig.device->upload(std::vector(total.size(), value), total);
    }
    const int64_t version = rig.store.version();
    rig.executor.apply_weight_update(version + 1, [&](const MasterWeights& master) {
      const Parameters& all = rig.model.parameters();
      const double norm = fold_norm(optimizer.gradient_squares(gradients), all, "gradient");
      const AdamW::Trial trial = optimizer.try_step(master, gradients, norm, 1e-6, version);
      fold_norm(trial.change_squares, all, "next value");
      return trial.update;
    });
  }

  Rig& rig;
  Gradients gradients{*rig.device, rig.model.parameters(), kNoParameter};
  AdamW optimizer{*rig.device, rig.model.parameters(), rig.options};
};

TEST(AdamW, StepsTooSmallForBfloat16AddUpAndSurviveAResume) {
  const Options options{.dtype = "bfloat16"};
  Rig first(tiny_model("llama"), options);
  first.edit([](WeightEditor& editor) { editor.tensor("model.embed_tokens.weight")[0] = 1; });
  ConstantGradient unbroken(first);
  for (int i = 0; i < 50; ++i) unbroken.step(0.01F);

  const TempFolder folder;
  save_policy(first.store, folder.path(), false);
  write_optimizer_files(*first.device, folder.path(), {}, unbroken.optimizer.state());
  Rig second(tiny_model("llama"), options);
  second.executor.restore(folder.path(), first.store.version(), first.store.digest().hex());
  ConstantGradient resumed(second);
  read_optimizer_files(*second.device, folder.path(), resumed.optimizer.state());
  for (int i = 0; i < 50; ++i) {
    unbroken.step(0.01F);
    resumed.step(0.01F);
  }
  EXPECT_EQ(second.store.digest().hex(), first.store.digest().hex());
  // Below 1, each step is rounded to a multiple of 6e-8.
  second.edit([](WeightEditor& editor) {
    EXPECT_NEAR(editor.tensor("model.embed_tokens.weight")[0], 1 - 1e-4, 100 * 3e-8);
  });
}

TEST(AdamW, RefusesAGradientThatIsNotFiniteAndKeepsItsMoments) {
  Rig troubled(tiny_model("llama"));
  Rig calm(tiny_model("llama"));
  for (Rig* rig : {&troubled, &calm}) {
    rig->edit([](WeightEditor&) {});
    ConstantGradient updates(*rig);
    updates.step(0.5F);
    for (const float bad : {NAN, INFINITY, 1e30F}) {
      if (rig == &calm) break;
      expect_error<RunError>([&] { updates.step(bad); }, {"not finite", "model.embed_tokens"});
    }
    updates.step(-0.25F);
  }
  EXPECT_EQ(troubled.store.version(), 3);
  EXPECT_EQ(troubled.store.digest().hex(), calm.store.digest().hex());
}

TEST(AdamW, DecaysMatricesOnlyUnlessToldAndNeverTheFrozenRouterBias) {
  for (const bool all : {false, true}) {
    Rig rig(tiny_model("grug_moe"));
    rig.options.ignore_eos = rig.options.mask_truncated_completions = true;  // no gradient
    rig.options.weight_decay_all = all;
    const auto digest = [&](const char* name) {
      return rig.store.with_master(
          [&](const MasterWeights& m) { return m.digest_of(rig.id_of(name)); });
    };
    const std::array before = {digest("lm_head.weight"), digest("model.norm.weight"),
                               digest("model.layers.0.mlp.router.bias")};
    rig.train();
    EXPECT_FALSE(digest("lm_head.weight") == before[0]);
    EXPECT_EQ(digest("model.norm.weight") == before[1], !all);
    EXPECT_TRUE(digest("model.layers.0.mlp.router.bias") == before[2]);
  }
}

}  // namespace
}  // namespace zerodrift::test
