// `arithmetic` as a user meets it on a CPU.
#include "api/inspect.h"
#include "io/json.h"
#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

TEST(ArithmeticOption, IsRecordedReplayedAndKeptByAResume) {
  Job job(in_mode(tiny_options(), "hopper"));
  job.options.stop_after_steps = 1;
  job.train();
  EXPECT_EQ(read_json(job.folder / "run.json")["options"]["arithmetic"], "hopper");
  job.options.stop_after_steps.reset();
  for (const char* other : {"ampere", "portable"}) {
    job.options.arithmetic = other;
    expect_error([&] { job.resume(); }, {"cannot resume", "arithmetic was \"hopper\"", other});
  }
  job.options.arithmetic = "hopper";
  job.resume();
  EXPECT_EQ(verify_run({job.folder.path()}), 3);
}

TEST(ArithmeticOption, ScoresItsOwnSamplesExactlyAndAnothersNot) {
  const auto policy = [](const char* mode) {
    return Policy(tiny_model("qwen3_moe"), in_mode(tiny_options(), mode));
  };
  const Rollout rollout = policy("hopper").generate(tiny_dataset().prompts, tiny_options());
  EXPECT_TRUE(policy("hopper").score(rollout.groups, tiny_options()) == rollout.groups);
  for (const char* other : {"ampere", "bfloat16"}) {
    EXPECT_FALSE(policy(other).score(rollout.groups, tiny_options()) == rollout.groups) << other;
  }
}

TEST(ArithmeticOption, NeedsBfloat16AndNativeNeedsAGpu) {
  Job job(tiny_options());
  for (const char* name : {"hopper", "ampere", "native"}) {
    job.options.arithmetic = name;
    expect_error([&] { job.train(); }, {name, "needs dtype bfloat16"});
  }
  job.options.dtype = "bfloat16";
  expect_error([&] { job.train(); }, {"'native' is a GPU's own", "hopper or ampere"});
}

}  // namespace
}  // namespace zerodrift::test
