// What the hooks are shown, what becomes of their results, and what happens if those are bad.
#include "support/hooks.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "api/inspect.h"
#include "sources/rollouts/batch.h"
#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

class UserHooks : public testing::Test {
 protected:
  UserHooks() { job_.options.max_completion_length = 6; }

  // Passes the result of the hook's second call through `spoil`. That must stop the run, which
  // must then go on as if nothing had happened.
  template <class Hook, class Spoil>
  void expect_resumable_stop(Hook Hooks::* which, const Hook& good, const Spoil& spoil,
                             const std::vector<std::string>& words) const {
    Job unbroken(job_.options);
    unbroken.callbacks.hooks.*which = good;
    unbroken.train();
    Job job(job_.options);
    int calls = 0;
    job.callbacks.hooks.*which = {good.name, [&](const auto&... arguments) {
                                    auto result = good.call(arguments...);
                                    if (++calls == 2) spoil(result);
                                    return result;
                                  }};
    expect_error<RunError>([&] { job.train(); }, words);
    EXPECT_EQ(job.lines("metrics.jsonl").size(), 1);
    job.resume();
    EXPECT_EQ(job.record(), unbroken.record());
  }

  Job job_;
  Hooks& hooks_ = job_.callbacks.hooks;
};

TEST_F(UserHooks, SelectPromptsSeesTheBatchesMoreThanRolloutAheadBeforeItsOwn) {
  for (const int64_t ahead : {0, 2}) {
    Job job(job_.options);
    job.options.max_steps = 8;
    job.options.rollout_interval = 2;
    job.options.rollout_ahead = ahead;
    job.options.reward_weights = {2};
    std::map<int64_t, Json> shown;
    job.callbacks.hooks.select_prompts.call = [&](int64_t step, int64_t count, auto history) {
      EXPECT_TRUE(shown.emplace(step, std::vector(history.begin(), history.end())).second);
      EXPECT_EQ(count, 2);
      return std::vector<int64_t>{step % 5, 4};
    };
    job.train();

    const std::vector<Json> log = job.lines("rollouts.jsonl");
    std::vector<Json> groups;
    for (size_t i = 0; i < log.size(); i += 3) {
      const int64_t step = log[i]["step"].get<int64_t>() - 1;
      groups.push_back(
          {{"step", step},
           {"row", i % 6 == 0 ? step % 5 : 4},
           {"rewards", {log[i]["reward"], log[i + 1]["reward"], log[i + 2]["reward"]}}});
      EXPECT_EQ(log[i]["row"], groups.back()["row"]);
    }
    ASSERT_EQ(std::ssize(shown), 4 + ahead);
    for (const auto& [step, history] : shown) {
      const int64_t known = 2 * std::max<int64_t>(0, step / 2 - ahead);
      EXPECT_EQ(history, Json(std::vector(groups.begin(), groups.begin() + known))) << step;
    }
  }
}

TEST_F(UserHooks, AnAdvantageFuncThatCentresRewardsEqualsTheBuiltInOneByCompletionOrByToken) {
  job_.options.scale_rewards = "none";
  job_.options.rollout_interval = 2;
  const std::string expected = job_.train().weights_digest;
  for (const bool by_token : {false, true}) {
    Job job(job_.options);
    std::vector<int64_t> steps;
    job.callbacks.hooks.advantage_func.call = [&](const Rollout& rollout, auto scored) {
      steps.push_back(scored[0].step);
      PerToken all;
      for (size_t g = 0; g < scored.size(); ++g) {
        for (size_t c = 0; c < scored[g].rewards.size(); ++c) {
          all.emplace_back(by_token ? rollout.groups[g].completions[c].tokens.size() : 1,
                           scored[g].rewards[c].value() - Spread(scored[g].rewards).mean);
        }
      }
      return all;
    };
    EXPECT_EQ(job.train().weights_digest, expected) << by_token;
    EXPECT_EQ(steps, (std::vector<int64_t>{0, 2}));
  }
}

TEST_F(UserHooks, DapoAsALossFuncEqualsTheBuiltInOneOnPolicy) {
  job_.options.mask_truncated_completions = true;
  job_.options.max_completion_length = 20;
  const std::string expected = Job(job_.options).train().weights_digest;
  double masked = 0;
  hooks_.loss_func.call = [&](const LossInput& in) {
    EXPECT_EQ(in.logprobs, in.old_logprobs);
    EXPECT_TRUE(in.ref_logprobs.empty());
    double tokens = 0;
    for (const auto& mask : in.mask) {
      tokens += std::reduce(mask.begin(), mask.end());
      masked += 1 - mask[0];
    }
    LossOutput out{0.5 + static_cast<double>(in.step), in.advantages};
    for (size_t i = 0; i < in.mask.size(); ++i) {
      for (double& value : out.gradients[i]) value *= -in.mask[i][0] / std::max(tokens, 1.0);
    }
    return out;
  };
  EXPECT_EQ(job_.train().weights_digest, expected);
  EXPECT_GT(masked, 0);
  EXPECT_GT(job_.column("metrics.jsonl", "grad_norm")[0], 0);
  EXPECT_EQ(job_.column("metrics.jsonl", "loss").dump(), "[0.5,1.5,2.5]");
}

TEST_F(UserHooks, ALossFuncSeesTheLiveTheOldAndTheReferenceLogprobsOffPolicy) {
  job_.options.rollout_interval = 2;
  job_.options.max_steps = 4;
  job_.options.beta = 0.1;
  Trainer trainer(job_.model, job_.options, job_.dataset);
  Rollout latest;
  job_.callbacks.reward = [&](const Rollout& rollout, int64_t step) {
    return tiny_reward(latest = rollout, step);
  };
  const auto logprobs_of = [](const std::vector<Group>& groups) {
    PerToken all;
    for (const Group& group : groups) {
      for (const Completion& one : group.completions)
        all.emplace_back(one.logprobs.begin(), one.logprobs.end());
    }
    return all;
  };
  hooks_.loss_func.call = [&](const LossInput& in) {
    EXPECT_EQ(in.logprobs, logprobs_of(trainer.policy().score(latest.groups, job_.options)));
    EXPECT_EQ(in.old_logprobs, logprobs_of(latest.groups));
    EXPECT_EQ(in.ref_logprobs, logprobs_of(Policy(job_.model).score(latest.groups, job_.options)));
    EXPECT_EQ(in.logprobs == in.old_logprobs, in.step % 2 == 0);
    return tiny_loss_func().call(in);
  };
  trainer.train(job_.callbacks);
  EXPECT_EQ(job_.column("losses.jsonl", "step").dump(), "[1,2,3,4]");
  EXPECT_THAT(job_.notices, testing::HasSubstr("beta only provides ref_logprobs"));
}

TEST_F(UserHooks, ALossFuncIsAskedAgainIfTheWeightsChangeAfterItHasSeenTheirLogprobs) {
  job_.options.max_steps = 1;
  job_.options.rollout_max_policy_lag = 1;
  Trainer trainer(job_.model, job_.options, job_.dataset);
  std::vector<bool> on_policy;
  hooks_.loss_func.call = [&](const LossInput& in) {
    on_policy.push_back(in.logprobs == in.old_logprobs);
    if (on_policy.size() == 1) {
      trainer.policy().apply_weight_update(
          1, [](WeightEditor& weights) { weights.tensor("model.norm.weight")[0] += 1; });
    }
    return tiny_loss_func().call(in);
  };
  trainer.train(job_.callbacks);
  EXPECT_EQ(on_policy, (std::vector<bool>{true, false}));
  EXPECT_EQ(job_.lines("losses.jsonl").size(), 1);
}

TEST_F(UserHooks, BadRowsStopTheRunResumablyAndNameTheFunction) {
  job_.options.max_prompt_length = 8;  // row 1 has 9 tokens
  const decltype(Hooks::select_prompts) good = {
      "pick", [](int64_t step, int64_t, auto) { return std::vector<int64_t>{0, 2 + step}; }};
  const auto expect = [&](const std::vector<int64_t>& rows, const char* words) {
    expect_resumable_stop(&Hooks::select_prompts, good, [&](auto& result) { result = rows; },
                          {"select_prompts pick", words});
  };
  expect({0}, "returned 1 rows, but was asked for 2");
  expect({0, 5}, "the row 5");
  expect({-1, 0}, "the row -1");
  expect({0, 1}, "longer than max_prompt_length");
}

TEST_F(UserHooks, BadAdvantagesStopTheRunResumablyAndNameTheFunction) {
  const auto expect = [&](void (*spoil)(PerToken&), const char* words) {
    expect_resumable_stop(&Hooks::advantage_func, tiny_advantage_func(), spoil,
                          {"advantage_func credit", words});
  };
  expect([](PerToken& all) { all.pop_back(); }, "for 5 completions, but there are 6");
  expect([](PerToken& all) { all[2].clear(); }, "0 advantages for completion 2");
  expect([](PerToken& all) { all[2].resize(7); }, "7 advantages for completion 2");
  expect([](PerToken& all) { all[4][0] = std::nan(""); },
         "nan among the advantages of completion 4");
}

TEST_F(UserHooks, ABadLossStopsTheRunResumablyAndNamesTheFunction) {
  const auto expect = [&](void (*spoil)(LossOutput&), const char* words) {
    expect_resumable_stop(&Hooks::loss_func, tiny_loss_func(), spoil,
                          {"loss_func objective", words});
  };
  expect([](LossOutput& out) { out.loss = std::numeric_limits<double>::infinity(); },
         "a loss of inf");
  expect([](LossOutput& out) { out.gradients.clear(); }, "for 0 completions");
  expect([](LossOutput& out) { out.gradients[1].push_back(0); }, "gradients for completion 1");
  expect([](LossOutput& out) { out.gradients[3][0] = 1e39; }, "1e+39 among the gradients");
}

TEST_F(UserHooks, AnAdvantageThatWouldOverflowALaterSliceIsRefusedBeforeItsBatchIsUsed) {
  job_.options.rollout_slices = 2;
  Job job(job_.options);
  job.callbacks.hooks.advantage_func = {"credit", [](const Rollout& rollout, auto scored) {
                                          PerToken all =
                                              tiny_advantage_func().call(rollout, scored);
                                          all.back()[0] = 3e38;
                                          return all;
                                        }};
  expect_error<RunError>([&] { job.train(); }, {"advantage_func credit", "3e+38"});
  job.callbacks.hooks.advantage_func = hooks_.advantage_func = tiny_advantage_func();
  EXPECT_EQ(job.resume().weights_digest, job_.train().weights_digest);
}

TEST_F(UserHooks, AResumeRefusesOtherHooksAndDiffNamesThem) {
  job_.options.stop_after_steps = 1;
  hooks_.loss_func = tiny_loss_func();
  job_.train();
  hooks_.loss_func.name = "other";
  expect_error([&] { job_.resume(); },
               {"other hooks", R"(loss_func was "objective" and is now "other")"});
  hooks_ = {};
  expect_error([&] { job_.resume(); }, {"other hooks", "is now null"});
  const Job plain(job_.options);
  plain.train();
  const Json result = diff_runs(plain.folder.path(), job_.folder.path());
  EXPECT_EQ(result["options"].dump(), R"({"loss_func":[null,"objective"]})");
  EXPECT_EQ(result["what"], "weights");
}

TEST_F(UserHooks, VerifyNeedsTheLoggedLosses) {
  hooks_.loss_func = tiny_loss_func();
  job_.train();
  put_file(job_.folder / "losses.jsonl", job_.lines("losses.jsonl")[0].dump() + "\n");
  expect_error<RunError>([&] { verify_run({job_.folder.path()}); }, {"losses.jsonl", "step 2"});
}

TEST_F(UserHooks, OptionsThatTheyReplaceAreNoticedOrRefused) {
  hooks_ = {{}, tiny_advantage_func(), tiny_loss_func()};
  job_.options.entropy_coef = 0.1;
  job_.options.scale_rewards = "batch";
  job_.train();
  EXPECT_THAT(job_.notices, testing::ContainsRegex("entropy_coef.*not with loss_func"));
  EXPECT_THAT(job_.notices, testing::ContainsRegex("scale_rewards.*not with advantage_func"));
  job_.options.top_entropy_quantile = 0.5;
  expect_error([&] { job_.train(); }, {"top_entropy_quantile", "loss_func"});
}

}  // namespace
}  // namespace zerodrift::test
