// Stale and future rollouts, and steps that fail or are overtaken half-way.
#include <cmath>
#include <semaphore>

#include "support/errors.h"
#include "support/hooked_device.h"
#include "support/models.h"
#include "support/steps.h"

namespace zerodrift::test {
namespace {

class ConcurrencyOfRollouts : public testing::Test {
 protected:
  void advance() {
    rig_.edit([](WeightEditor& editor) { editor.tensor("model.norm.weight")[0] += 0.5F; });
  }

  // Someone else publishes a version while each of the first `times` rewards is computed.
  Steps::Rewarder overtaken(int times) {
    return [this, times](const Rollout& rollout, int64_t step) mutable {
      if (times-- > 0) advance();
      return tiny_reward(rollout, step);
    };
  }

  static void expect_versions(const StepResult& result, int64_t rollout, int64_t published,
                              double dropped) {
    EXPECT_EQ(result.report.rollout_version, rollout);
    EXPECT_EQ(result.policy_version, published);
    EXPECT_EQ(result.backward.metrics.at("rollouts_dropped"), dropped);
  }

  std::shared_ptr<HookedDevice> device_ = std::make_shared<HookedDevice>();
  Rig rig_{tiny_model("llama"), tiny_options(), device_};
};

TEST_F(ConcurrencyOfRollouts, OneThatGoesStaleDuringItsRewardIsCountedAndSampledAgain) {
  expect_versions(Steps(rig_, overtaken(1)).step(), 1, 2, 1);
}

TEST_F(ConcurrencyOfRollouts, OneThatGoesStaleDuringGenerationIsNeverRewarded) {
  device_->after_sample = [&](const Tensor&, std::span<TokenScore>) {
    if (rig_.store.version() == 0) advance();
  };
  const auto reward = [](const Rollout& rollout, int64_t step) {
    EXPECT_EQ(rollout.policy_version, 1);
    return tiny_reward(rollout, step);
  };
  expect_versions(Steps(rig_, reward).step(), 1, 2, 1);
}

TEST_F(ConcurrencyOfRollouts, ALagExactlyAtTheLimitPasses) {
  rig_.options.rollout_max_policy_lag = 1;
  expect_versions(Steps(rig_, overtaken(1)).step(), 0, 2, 0);
}

TEST_F(ConcurrencyOfRollouts, ACachedOnePastTheLimitIsNotReused) {
  rig_.options.rollout_interval = 2;
  Steps steps(rig_);
  steps.step();
  advance();
  expect_versions(steps.step(), 2, 3, 1);
}

TEST_F(ConcurrencyOfRollouts, AGradientThatIsOvertakenBeforeItsCommitIsThrownAway) {
  device_->after_score = [&](const Tensor&, std::span<TokenScore>) {
    if (rig_.store.version() == 0) advance();
  };
  const StepResult result = Steps(rig_).step();
  expect_versions(result, 1, 2, 1);

  Rig calm(tiny_model("llama"));
  calm.edit([](WeightEditor& editor) { editor.tensor("model.norm.weight")[0] += 0.5F; });
  EXPECT_EQ(result.weights_digest, calm.train().digests[0]);
}

TEST_F(ConcurrencyOfRollouts, ThatAlwaysGoStaleEndTheRun) {
  expect_error<RunError>([&] { Steps(rig_, overtaken(100)).step(); },
                         {"went stale", "rollout_max_policy_lag"});
}

TEST_F(ConcurrencyOfRollouts, AStaleOneIsNotCachedAndAFutureOneIsAnError) {
  RolloutCache cache(rig_.store.versions(), 0);
  advance();
  const auto stamped = [](int64_t version) { return std::make_shared<Batch>(Batch{0, {version}}); };
  EXPECT_FALSE(cache.insert(stamped(0)));
  expect_error<RunError>([&] { cache.insert(stamped(57)); }, {"version 57", "only 1"});
  expect_error<RunError>([&] { cache.accept({2}); }, {"version 2", "only 1"});
  EXPECT_EQ(cache.peek(), nullptr);
  EXPECT_EQ(cache.dropped(), 1);
}

TEST_F(ConcurrencyOfRollouts, AnOptimizerThatFailsHalfWayLeavesAllStateForARetry) {
  Steps steps(rig_);
  steps.step();
  const std::string before = steps.fingerprint();
  device_->after_try_adamw = [](std::span<double> leaves) { leaves[leaves.size() / 2] = NAN; };
  expect_error<RunError>([&] { steps.step(); }, {"not finite", "model.layers."});
  EXPECT_EQ(steps.fingerprint(), before);
  device_->after_try_adamw = [](std::span<double>) { throw RunError("the device was lost"); };
  expect_error<RunError>([&] { steps.step(); }, {"the device was lost"});
  EXPECT_EQ(steps.fingerprint(), before);
  device_->after_try_adamw = nullptr;
  EXPECT_EQ(steps.step().weights_digest, Rig(tiny_model("llama")).train().digests[1]);
}

TEST_F(ConcurrencyOfRollouts, AFailureInsideTheBackwardPassLeavesNoPartOfItsGradient) {
  rig_.limits.merged_packs = 1;
  rig_.limits.head_rows = 5;
  device_->after_score = [call = 0](const Tensor&, std::span<TokenScore>) mutable {
    if (++call == 9) throw RunError("out of memory");
  };
  Steps steps(rig_);
  expect_error<RunError>([&] { steps.step(); }, {"out of memory"});
  EXPECT_EQ(steps.step().weights_digest, Rig(tiny_model("llama")).train().digests[0]);
}

// The two extremes of timing: a reward starts only when its step needs it, or ends before the step
// after the one that sampled its batch.
TEST_F(ConcurrencyOfRollouts, RewardsAheadGiveOneAnswerHoweverLateOrEarlyTheyCome) {
  constexpr int64_t kSteps = 5;
  const auto run = [&](bool late) {
    const auto device = std::make_shared<HookedDevice>();
    Rig rig(tiny_model("llama"), tiny_options(), device);
    rig.options.max_steps = kSteps;
    rig.options.rollout_ahead = 2;
    std::counting_semaphore<> allowed(late ? 0 : kSteps);
    std::atomic<int64_t> rewarded = 0;
    Steps steps(rig, [&](const Rollout& rollout, int64_t step) {
      allowed.acquire();
      EXPECT_EQ(rollout.policy_version, std::max<int64_t>(step - 2, 0));
      ++rewarded;
      return tiny_reward(rollout, step);
    });
    for (int64_t step = 0; step < kSteps; ++step) {
      if (late) allowed.release();
      steps.step();
      while (!late && rewarded < std::min(step + 3, kSteps)) std::this_thread::yield();
    }
    return rig.store.digest().hex();
  };
  EXPECT_EQ(run(true), run(false));
}

}  // namespace
}  // namespace zerodrift::test
