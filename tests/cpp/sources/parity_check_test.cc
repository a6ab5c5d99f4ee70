#include "sources/rollouts/parity_check.h"

#include <bit>

#include "support/errors.h"
#include "support/hooked_device.h"
#include "support/models.h"
#include "support/steps.h"

namespace zerodrift::test {
namespace {

void flip(float& value, int bit = 0) {
  value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) ^ 1U << bit);
}

// Every completion has 12 tokens, and each of the sampler's calls draws a position of all six.
class ParityCheck : public testing::Test {
 protected:
  static Options options() {
    Options options = tiny_options();
    options.ignore_eos = true;
    return options;
  }

  void flip_sampled(int batch, int group, int completion, int position) {
    device_->after_sample = [=, call = 0](const Tensor&, std::span<TokenScore> scores) mutable {
      if (call++ == 12 * batch + position) flip(scores[3 * group + completion].logprob);
    };
  }

  void expect_trip(Steps& steps, const std::vector<std::string>& words) {
    const std::string before = steps.fingerprint();
    expect_error<DriftError>([&] { steps.step(); }, words);
    EXPECT_EQ(steps.fingerprint(), before);
  }

  std::shared_ptr<HookedDevice> device_ = std::make_shared<HookedDevice>();
  Rig rig_{tiny_model("llama"), options(), device_};
};

TEST_F(ParityCheck, TripsOnOneBitOfTheSamplersAndCommitsNothing) {
  flip_sampled(1, 1, 2, 7);
  Steps steps(rig_);
  steps.step();
  expect_trip(steps, {"version 1", "group 1", "completion 2", "position 7"});
}

TEST_F(ParityCheck, TripsOnOneBitOfTheLearners) {
  device_->after_score = [](const Tensor&, std::span<TokenScore> scores) {
    if (scores.size() == 72) flip(scores.back().logprob);
  };
  Steps steps(rig_);
  expect_trip(steps, {"version 0", "group 1", "completion 2", "position 11"});
}

TEST_F(ParityCheck, TripsOnOneBitOfTheSamplersKvCache) {
  Steps steps(rig_);
  device_->after_store_kv = [done = false](std::span<const KvSlot> slots,
                                           const KvCache& cache) mutable {
    if (slots.size() != 6 || std::exchange(done, true)) return;
    flip(cache.values(slots[4].page, 0)[slots[4].offset * cache.shape.head_dim], 20);
  };
  expect_trip(steps, {"group 1", "completion 1", "position 1 "});
}

TEST_F(ParityCheck, TripsOnTheUnfilteredLogProbWhereTopKLeavesOneToken) {
  rig_.options.top_k = 1;
  device_->after_sample = [](const Tensor&, std::span<TokenScore> scores) {
    ASSERT_EQ(scores[0].logprob, 0);
    flip(scores[0].full_logprob);
  };
  Steps steps(rig_);
  expect_trip(steps, {"unfiltered log-prob", "group 0", "completion 0", "position 0"});
}

TEST_F(ParityCheck, CountsTheTokensOfEachUpdateThatItHasChecked) {
  constexpr double kGroup = 3 * 12;
  const auto counts = [](int64_t ahead, int64_t slices) {
    Rig rig(tiny_model("llama"), options());
    rig.options.max_steps = 4;
    rig.options.rollout_ahead = ahead;
    rig.options.rollout_slices = slices;
    Steps steps(rig);
    std::vector<double> checked(4);
    for (double& count : checked) count = steps.step().backward.metrics.at("parity/tokens_checked");
    return checked;
  };
  EXPECT_EQ(counts(0, 1), std::vector(4, 2 * kGroup));
  EXPECT_EQ(counts(1, 1), (std::vector{2 * kGroup, kGroup, kGroup, kGroup}));
  // The group that is scored at once lies in each batch's first slice, which is on-policy anyway.
  EXPECT_EQ(counts(0, 2), (std::vector<double>{2 * kGroup, 0, 2 * kGroup, 0}));
}

TEST_F(ParityCheck, ChecksTokensThatTheLossMasks) {
  rig_.options.mask_truncated_completions = true;
  flip_sampled(0, 0, 1, 0);
  Steps steps(rig_);
  expect_trip(steps, {"group 0", "completion 1", "position 0"});
}

TEST_F(ParityCheck, TripsOnABatchSampledAheadUnderItsOwnVersion) {
  rig_.options.rollout_ahead = 1;
  flip_sampled(2, 0, 1, 4);
  Steps steps(rig_);
  steps.step();
  expect_trip(steps, {"version 1", "group 0", "completion 1", "position 4"});
}

// Or a checkpoint would hold the rollout, and every resume would trip on it again.
TEST_F(ParityCheck, DropsTheRolloutThatTrippedIt) {
  flip_sampled(0, 1, 0, 3);
  Steps steps(rig_);
  expect_trip(steps, {"position 3"});
  EXPECT_EQ(steps.step().weights_digest, Rig(tiny_model("llama"), options()).train().digests[0]);
}

TEST(Parity, RefusesOnPolicyRatiosOtherThanOne) {
  BackwardResult backward;
  backward.trained_tokens = 1;
  backward.metrics.set("ratio/min", 1);
  backward.metrics.set("clip_ratio/region_mean", 0);
  backward.metrics.set("ratio/max", 1 + 0x1p-52);
  expect_error<DriftError>([&] { check_ratios(backward, {}); }, {"ratios from 1 to 1.0000"});
}

TEST(Scoring, RunsTheTrainingCodeAndCommitsNothing) {
  Rig rig(tiny_model("grug_moe"));
  Steps steps(rig);
  steps.step();
  const std::string before = steps.fingerprint();
  const std::vector<Group> groups = rig.sample(tiny_dataset({40, 3}).prompts).groups;
  const int64_t live = rig.device->memory_use().live;

  EXPECT_TRUE(rig.score(groups) == rig.learn(groups, {{1, 0, -1}, {2, -1, -1}}).backward.scores);
  EXPECT_EQ(rig.device->memory_use().live, live);
  EXPECT_EQ(steps.fingerprint(), before);
  EXPECT_EQ(steps.step().weights_digest, Rig(tiny_model("grug_moe")).train().digests[1]);
}

}  // namespace
}  // namespace zerodrift::test
