// No layout of ranks changes a digest, a rollout, a metric or the saved model.
#include <gtest/gtest.h>

#include "executor/cluster.h"

namespace zerodrift::test {
namespace {

using Change = std::function<void(Job&)>;

// One of each kind: experts everywhere, experts split, and separate samplers split another way.
const std::vector<Split> kKinds = {{3}, {4, 2}, {5, 2, 3, 3}};

// Returns the one process's record.
std::string expect_same_bits(const Path& model, const Change& change,
                             const std::vector<Split>& splits = kKinds) {
  const auto record_on = [&](const Split& split) {
    Job job(tiny_options(), model);
    job.options.max_steps = 2;
    job.options.prompts_per_step = 3;
    job.options.max_completion_length = 8;
    job.options.save_steps = 0;
    job.dataset = tiny_dataset({5, 14, 3, 1, 7, 9});
    change(job);
    train_on(split, job);
    return portable_record(job);
  };
  std::string alone = record_on({});
  EXPECT_FALSE(alone.find("\ngrad_norm 0.0\n") < alone.size());
  for (const Split& split : splits) EXPECT_EQ(record_on(split), alone) << split.name();
  return alone;
}

// Snowball, and a dense model whose head is its embedding.
class RanksMatchOneProcess : public testing::TestWithParam<std::tuple<const char*, const char*>> {
 protected:
  static Path model() { return tiny_model(std::get<0>(GetParam())); }
  static void set_mode(Job& job) { job.options = in_mode(job.options, std::get<1>(GetParam())); }
};

TEST_P(RanksMatchOneProcess, WhenAllSampleAndLearn) {
  // Four ranks are more than the three prompts.
  expect_same_bits(model(), set_mode, {{2}, {3}, {4}, {2, 2}, {4, 2}, {4, 4}, {4, 2, 0, 4}});
}

TEST_P(RanksMatchOneProcess, WithSeparateSamplers) {
  for (const int64_t ahead : {0, 1}) {
    SCOPED_TRACE(ahead);
    const auto change = [&](Job& job) {
      set_mode(job);
      job.options.max_steps = 2 + ahead;
      job.options.rollout_ahead = ahead;
    };
    expect_same_bits(model(), change, {{2, 1, 1}, {6, 2, 4, 2}});
  }
}

TEST_P(RanksMatchOneProcess, WhenSavedOnFourAndResumedOnOneOrThree) {
  Job whole(tiny_options(), model());
  set_mode(whole);
  whole.options.beta = 0.1;
  whole.options.rollout_ahead = 1;
  whole.train();
  for (const Split& split : {Split{1}, Split{3, 2, 1}}) {
    Job job(whole.options, model());
    job.options.stop_after_steps = 1;
    EXPECT_TRUE(train_on({4, 2}, job).stopped);
    job.options.stop_after_steps.reset();
    train_on(split, job, true);
    EXPECT_EQ(portable_record(job), portable_record(whole)) << split.name();
  }
}

TEST_P(RanksMatchOneProcess, WithPacksSplitAndResumedUnderAnotherLayoutAtEveryStep) {
  Job whole(tiny_options(), model());
  set_mode(whole);
  whole.options.prompts_per_step = 5;
  whole.options.pack_tokens = 45;
  whole.options.beta = 0.1;
  whole.train();
  Job job(whole.options, model());
  int64_t steps = 0;
  for (const Split& split : {Split{4, 2}, Split{3}, Split{5, 3, 2, 2}}) {
    job.options.stop_after_steps = ++steps;
    job.options.micro_batch_tokens = steps == 2 ? 64 : 32;
    job.options.gradient_checkpointing = steps == 1;
    train_on(split, job, steps > 1);
  }
  EXPECT_EQ(portable_record(job), portable_record(whole));
}

INSTANTIATE_TEST_SUITE_P(Models, RanksMatchOneProcess,
                         testing::Combine(testing::Values("grug_moe", "llama"),
                                          testing::ValuesIn(kModes)));

TEST(RanksMatch, WithGroupsSplitAcrossChunksAndChains) {
  for (const char* mode : {"float32", "hopper", "ampere"}) {
    SCOPED_TRACE(mode);
    expect_same_bits(tiny_model("grug_moe", R"({"num_experts": 3})"), [&](Job& job) {
      job.options = in_mode(job.options, mode);
      job.dataset = tiny_dataset({300, 2, 70});
      job.options.num_generations = 5;
      job.options.max_steps = 1;
      job.options.micro_batch_tokens = 64;
      job.options.gradient_checkpointing = true;
      job.options.max_running_sequences = 2;
    });
  }
}

TEST(RanksMatch, WithKlAndBalanceLossOnATiedMixture) {
  const std::string record = expect_same_bits(tiny_model("granitemoe"), [](Job& job) {
    job.options.beta = 0.1;
    job.options.router_aux_loss_coef = 0.05;
  });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "aux_loss", record);
}

TEST(RanksMatch, WithSequenceRatiosOnReusedRollouts) {
  expect_same_bits(tiny_model("qwen2_moe"), [](Job& job) {
    job.options.importance_sampling_level = "sequence";
    job.options.rollout_interval = 2;
    job.options.top_p = 0.9;
  });
}

TEST(RanksMatch, WhenSomeGroupsHaveNoAdvantage) {
  const std::string record = expect_same_bits(tiny_model("grug_moe"), [](Job& job) {
    job.options.prompts_per_step = 4;
    job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
      Scores scores = tiny_reward(rollout, step);
      std::fill_n(scores.rewards[0].values.begin() + 3 * step, 6, 1.0);
      return scores;
    };
  });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "frac_reward_zero_std 0.5\n", record);
}

TEST(RanksMatch, WithPacksOfGroupsSomeOfWhichHaveNoAdvantage) {
  for (const double balance : {0.0, 0.05}) {
    expect_same_bits(tiny_model("qwen3_moe"), [&](Job& job) {
      job.options.prompts_per_step = 6;
      job.options.pack_tokens = 40;
      job.options.micro_batch_tokens = 32;
      job.options.router_aux_loss_coef = balance;
      job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
        Scores scores = tiny_reward(rollout, step);
        std::fill_n(scores.rewards[0].values.begin() + 3, 3, 1.0);
        return scores;
      };
    });
  }
}

TEST(RanksMatch, WithAdapters) {
  for (const char* architecture : {"qwen3_moe", "grug_moe"}) {
    expect_same_bits(tiny_model(architecture), [](Job& job) {
      job.options.lora_r = 2;
      job.options.beta = 0.1;
    });
  }
}

// Each family's own kinds of parameter are sharded, and its experts dispatched.
TEST(RanksMatch, InEveryArchitectureWithSplitGroups) {
  for (size_t i = 0; i < kArchitectures.size(); ++i) {
    const Path model = tiny_model(kArchitectures[i]);
    for (const bool adapted : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, adapted: {}", kArchitectures[i], adapted));
      const auto change = [&](Job& job) {
        job.options = with_adapters(job.options, adapted);
        job.options.dtype = (i % 2 == 0) == adapted ? "float32" : "bfloat16";
        job.options.micro_batch_tokens = 32;
        job.options.gradient_checkpointing = i % 4 < 2;
        job.dataset = tiny_dataset({34, 2, 9});
      };
      expect_same_bits(model, change, {adapted ? Split{2, 2} : Split{4, 2, 2, 2}});
    }
  }
}

TEST(RanksMatch, WhenOneExpertGetsEveryToken) {
  const std::string record = expect_same_bits(lopsided_snowball(1), [](Job&) {});
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "router/dead_experts 0.8\n", record);
}

// Teams of five bring one rank more than twice what a round takes, and the rounds cut their packs.
TEST(RanksMatch, WhenOneExpertGetsEveryTokenInSeveralRounds) {
  for (const char* mode : {"float32", "bfloat16", "hopper"}) {
    for (const bool recomputed : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, recomputed: {}", mode, recomputed));
      const auto change = [&](Job& job) {
        job.options = with_adapters(in_mode(job.options, mode), recomputed && mode[0] == 'b');
        job.options.max_steps = 1;
        job.options.prompts_per_step = 6;
        job.options.pack_tokens = 40;
        job.options.micro_batch_tokens = 32;
        job.options.gradient_checkpointing = recomputed;
        job.dataset = tiny_dataset({45, 30, 3, 61, 27, 39});
      };
      expect_same_bits(lopsided_snowball(1), change, {{5, 5}, {6, 3, 3, 3}});
    }
  }
}

// Its experts are large enough for WholeChains.
TEST(RanksMatch, WhenSplitPacksHoldRowsBack) {
  const Path model = tiny_model("mixtral", R"({"hidden_size": 520, "intermediate_size": 520,
      "num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2})");
  const auto record_on = [&](const Split& split, std::optional<int64_t> micro_batch_tokens) {
    Job job(supervised_options(), model);
    job.options.max_steps = 1;
    job.options.save_steps = 0;
    job.options.pack_tokens = 200;
    job.options.micro_batch_tokens = micro_batch_tokens;
    job.dataset = tiny_examples({450, 90, 150, 40});
    train_on(split, job);
    return portable_record(job);
  };
  const std::string whole = record_on({}, std::nullopt);
  for (const Split& split : {Split{1}, Split{2}, Split{3, 3}}) {
    EXPECT_EQ(record_on(split, 96), whole) << split.name();
  }
}

TEST(RanksMatch, InGenerationAndScoringAfterTraining) {
  const Job alone;
  const Job many;
  const auto use = [](const Job& job, const Options& options) {
    Trainer trainer(job.model, options, job.dataset);
    trainer.train(job.callbacks);
    const Rollout rollout = trainer.policy().generate(job.dataset.prompts, options, 3);
    EXPECT_TRUE(trainer.policy().score(rollout.groups, options) == rollout.groups);
    return rollout;
  };
  const Rollout expected = use(alone, alone.options);
  const Options options = Split{4, 2, 2, 2}.applied_to(many.options);
  EXPECT_EQ(run_ranks(4, [&](int) { EXPECT_TRUE(use(many, options) == expected); }), "");
}

}  // namespace
}  // namespace zerodrift::test
