// What goes wrong among ranks is named, and leaves none of them waiting.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>

#include "executor/claims.h"
#include "executor/cluster.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

TEST(RanksPublication, EachSliceIsClaimedExactlyOnceInEachReplica) {
  const Rig rig(tiny_model("grug_moe"));
  const Parameters& parameters = rig.model.parameters();
  const RankLayout layout(rig.model, Split{5, 1, 4, 2}.applied_to({}), 5);
  const ParameterId slice = rig.id_of("model.layers.1.mlp.experts.4.up_proj.weight");
  const ParameterId norm = rig.id_of("model.norm.weight");
  rig.store.with_master([&](const MasterWeights& master) {
    std::vector<Claims> honest(5);
    for (int rank = 0; rank < 5; ++rank) {
      for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
        if (layout.samples_with(rank, id)) honest[rank].push_back({id, master.digest_of(id)});
      }
    }
    EXPECT_EQ(verify_claims(honest, layout, parameters, master), 2 * 5 * 3);

    // A claim that one rank loses, and that another gains; rank 0 samples nothing.
    const auto expect_refusal = [&](ParameterId id, int loser, int gainer) {
      std::vector<Claims> claims = honest;
      std::erase_if(claims[loser], [&](const Claim& claim) { return claim.id == id; });
      claims[gainer].push_back({id, master.digest_of(id)});
      expect_error<RunError>([&] { verify_claims(claims, layout, parameters, master); },
                             {parameters[id].name});
    };
    expect_refusal(slice, 4, 0);
    expect_refusal(slice, 0, 4);
    expect_refusal(slice, 4, 3);
    expect_refusal(slice, 4, 2);
    expect_refusal(norm, 3, 4);
  });
}

// Every rank must refuse to build a trainer, when the last has been given something else.
void expect_refusal(const Split& split, const std::function<void(Job&)>& change,
                    const std::vector<std::string>& words) {
  Job usual(split.applied_to(tiny_options()));
  Job odd(usual.options);
  change(odd);
  const auto body = [&](int rank) {
    const Job& job = rank == split.ranks - 1 ? odd : usual;
    expect_error([&] { const Trainer trainer(job.model, job.options, job.dataset); }, words);
  };
  EXPECT_EQ(run_ranks(split.ranks, body), "");
}

TEST(RanksThatDiffer, InOptionsOrDataAreRefused) {
  expect_refusal({3}, [](Job& job) { job.options.seed = 7; },
                 {"seed is 42 on rank 0 and 7 on rank 2"});
  expect_refusal({2}, [](Job& job) { job.options.expert_parallel = 2; }, {"expert_parallel"});
  expect_refusal({3}, [](Job& job) { job.dataset.prompts[1].pop_back(); }, {"dataset", "rank 2"});
}

TEST(RanksThatDiffer, InTheirModelAreRefused) {
  const TempFolder edited;
  Policy policy(tiny_model("qwen3_moe"));
  policy.apply_weight_update(1, [](WeightEditor& w) { w.tensor("model.norm.weight")[3] += 1; });
  policy.save(edited.path());
  write_file(edited / "config.json", tiny_config("qwen3_moe"));
  expect_refusal({2}, [&](Job& job) { job.model = edited.path(); },
                 {"model differs", "rank 1", "model.norm.weight"});
  // The first leaves every tensor as it is.
  for (const char* config : {R"({"rope_theta": 600})", R"({"num_hidden_layers": 3})"}) {
    expect_refusal({2}, [&](Job& job) { job.model = tiny_model("qwen3_moe", config); },
                   {"model differs", "rank 1", "config.json"});
  }
  expect_refusal({2}, [](Job& job) { job.model /= "absent"; }, {"on rank 1", "absent"});
}

TEST(RanksThatDiffer, OnlyInHowTheyCutWorkUpGiveTheSameBits) {
  Job alone;
  Job many;
  alone.dataset = many.dataset = tiny_dataset();
  alone.train();
  const auto body = [&](int rank) {
    Options options = Split{4, 2, 2, 2}.applied_to(many.options);
    if (rank % 2 == 1) {
      options.micro_batch_tokens = 32;
      options.gradient_checkpointing = true;
      options.max_running_sequences = 1;
    }
    Trainer(many.model, options, many.dataset).train(many.callbacks);
  };
  EXPECT_EQ(run_ranks(4, body), "");
  EXPECT_EQ(portable_record(many), portable_record(alone));
}

TEST(RanksThatDiffer, InTheirCallsEndTheJob) {
  const Job job;
  const auto body = [&](int rank) {
    const Policy policy = Trainer(job.model, job.options, job.dataset).policy();
    if (rank == 0) policy.save(job.folder / "model");
    policy.generate(job.dataset.prompts, job.options);
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "called generate while rank 0 called save",
                      run_ranks(2, body));
}

TEST(RanksLayout, ThatDoesNotFitIsRefused) {
  const auto same = [](Job&) {};
  expect_refusal({3, 2}, same, {"expert_parallel is 2", "3 learner"});
  expect_refusal({4, 1, 3, 2}, same, {"sampler_expert_parallel is 2", "3 sampler"});
  expect_refusal({2, 1, 2}, same, {"sampler_ranks is 2", "none of the 2"});
  expect_refusal({8, 8}, same, {"expert_parallel is 8", "7 experts"});
  expect_error([] { Job(Split{1, 1, 1}.applied_to(tiny_options())).train(); }, {"mpirun"});
}

TEST(RanksFailure, OfARewardReachesAllAndLeavesACheckpoint) {
  Job whole;
  whole.options.rollout_ahead = 1;
  Job job(whole.options);
  job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
    if (step == 1) throw RunError("the judge is away");
    return tiny_reward(rollout, step);
  };
  const auto body = [&](int) {
    Trainer trainer(job.model, Split{3, 1, 1}.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"the judge is away"});
    expect_error([&] { trainer.policy().apply_weight_update(9, {}); }, {"several ranks"});
  };
  EXPECT_EQ(run_ranks(3, body), "");
  job.callbacks.reward = tiny_reward;
  EXPECT_EQ(job.resume().weights_digest, whole.train().weights_digest);
}

TEST(RanksFailure, AStopOnAnyRankSavesAfterTheStep) {
  const Job whole;
  whole.train();
  for (const int asker : {1, 2}) {
    Job job;
    std::atomic<Trainer*> asking = nullptr;
    job.callbacks.reward = [&](const Rollout& rollout, int64_t step) {
      if (step == 1) asking.load()->request_stop();
      return tiny_reward(rollout, step);
    };
    const auto body = [&](int rank) {
      Trainer trainer(job.model, Split{3, 1, 1}.applied_to(job.options), job.dataset);
      if (rank == asker) asking = &trainer;
      const Outcome outcome = trainer.train(job.callbacks);
      EXPECT_EQ(std::pair(outcome.stopped, outcome.step), std::pair(true, int64_t{2}));
      EXPECT_FALSE(trainer.resume(job.callbacks).stopped);
    };
    EXPECT_EQ(run_ranks(3, body), "");
    EXPECT_PRED_FORMAT2(testing::IsSubstring, fmt::format("Rank {} was told to stop", asker),
                        job.notices);
    EXPECT_EQ(portable_record(job), portable_record(whole));
  }
}

// Rank 1 fails to gather the next stage, and rank 0 fails in this one.
TEST(RanksFailure, OnBothOfTheLearnersThreadsEndsTheJob) {
  const Job job;
  std::atomic<int> gatherings = 0;
  const auto tampering = [&](const Exchange& call, const auto& deliver) {
    if (call.rank == 1 && call.channel == Channel::kPrefetch && ++gatherings > 2) {
      throw RunError("out of memory");
    }
    if (call.rank == 0 && call.channel == Channel::kMain && gatherings > 0) {
      throw RunError("out of memory");
    }
    deliver();
  };
  const auto body = [&](int) {
    Trainer(job.model, Split{3, 2, 1}.applied_to(job.options), job.dataset).train(job.callbacks);
  };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "out of memory", run_ranks(3, body, tampering));
}

TEST(RanksFailure, OfANoticeAfterTheUpdateCostsNoBit) {
  Job whole;
  whole.options.prompts_per_step = 3;
  Job job(whole.options);
  job.callbacks.on_notice = [](const std::string& text) {
    if (text.starts_with("Without pack_tokens")) throw RunError("the terminal is gone");
  };
  const auto body = [&](int) {
    Trainer trainer(job.model, job.options, job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"the terminal is gone"});
  };
  EXPECT_EQ(run_ranks(2, body), "");
  EXPECT_EQ(job.resume().weights_digest, whole.train().weights_digest);
}

// The reward's thread and the loop's both send messages, and both need the policy's lock.
TEST(RanksCallbacks, ARewardThatScoresWhileTheLoopGoesOnChangesNothing) {
  Job whole;
  whole.options.max_steps = 12;
  whole.options.rollout_ahead = 1;
  const std::string digest = whole.train().weights_digest;
  const Job job(whole.options);
  const auto body = [&](int) {
    Trainer trainer(job.model, job.options, job.dataset);
    const auto reward = [&](const Rollout& rollout, int64_t step) {
      for (int i = 0; i < 5; ++i) trainer.policy().score(rollout.groups, job.options);
      return tiny_reward(rollout, step);
    };
    EXPECT_EQ(trainer.train({reward}).weights_digest, digest);
  };
  EXPECT_EQ(run_ranks(2, body), "");
}

TEST(RanksFailure, OfASamplerThatWorksAloneLeavesTheJobUsable) {
  const Job job;
  const auto body = [&](int) {
    Options options = job.options;
    options.max_memory = int64_t{2} << 30;
    Trainer trainer(job.model, options, job.dataset);
    options.max_completion_length = 1 << 24;
    expect_error([&] { trainer.policy().generate(job.dataset.prompts, options); }, {"memory"});
    EXPECT_EQ(trainer.train(job.callbacks).step, 3);
  };
  EXPECT_EQ(run_ranks(2, body), "");
}

}  // namespace
}  // namespace zerodrift::test
