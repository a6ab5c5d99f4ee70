// Loading a library built with fast-math turns on flush-to-zero for the thread that loads it. That
// may happen before a run, or inside any of its callbacks.
#include "base/float_mode.h"

#include <gtest/gtest.h>

#include "support/job.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace zerodrift::test {
namespace {

void flush_to_zero() {
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040U);
#else
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | uint64_t{1} << 24));
#endif
}

bool flushes() {
  const volatile float denormal = 0x1p-140F;
  return denormal * 2 == 0;
}

class FloatMode : public testing::Test {
 protected:
  // The last token is never sampled or looked up, so only weight decay moves its denormal row.
  FloatMode() {
    Policy policy(tiny_model("qwen3_moe", R"({"vocab_size": 38})"));
    policy.apply_weight_update(1, [](WeightEditor& editor) {
      std::ranges::fill(editor.tensor("model.embed_tokens.weight").last(19), 0x1p-130F);
    });
    policy.save(model_.path());
    options_.valid_vocab_size = 37;
    options_.threads = 2;
    expected_ = Job(options_, model_.path()).train().weights_digest;
  }

  StandardFloatMode restored_afterwards_;
  TempFolder model_;
  Options options_ = tiny_options();
  std::string expected_;
};

TEST_F(FloatMode, OfTheCallerChangesNoBitAndIsLeftAsItWas) {
  flush_to_zero();
  std::fesetround(FE_UPWARD);
  EXPECT_EQ(Job(options_, model_.path()).train().weights_digest, expected_);
  EXPECT_TRUE(flushes());
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
}

TEST_F(FloatMode, SetByACallbackChangesNoBit) {
  Job job(options_, model_.path());
  job.options.save_steps = 1;
  job.callbacks.on_start = [](int64_t) { flush_to_zero(); };
  job.callbacks.on_step = [](const std::string&) { flush_to_zero(); };
  job.callbacks.on_save = [](const Path&) { flush_to_zero(); };
  EXPECT_EQ(job.train().weights_digest, expected_);
  EXPECT_FALSE(flushes());
}

}  // namespace
}  // namespace zerodrift::test
