// What `cuda` must do, whether its kernels run on a GPU or under the executor.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cuda/gpu_cases.h"
#include "support/folder.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

class CudaKernel : public testing::TestWithParam<size_t> {};

TEST_P(CudaKernel, GivesTheReferenceBits) {
  EXPECT_EQ(difference_on_cuda(gpu_cases()[GetParam()], Arithmetic::kPortable), "");
}

TEST_P(CudaKernel, GivesTheReferenceBitsOnTensorCores) {
  const OpCase& op = gpu_cases()[GetParam()];
  if (op.multiplies) {
    EXPECT_EQ(difference_on_cuda(op, native_arithmetic()), "");
  }
}

INSTANTIATE_TEST_SUITE_P(Table, CudaKernel, testing::Range(size_t{0}, gpu_cases().size()),
                         [](const auto& one) { return gpu_cases()[one.param].name; });

// Trains, and checks that the weights moved.
std::string trained_digest(const std::string& architecture, Options options,
                           const std::string& device) {
  const TempFolder folder;
  options.device = device;
  options.output_dir = folder / "run";
  const bool supervised = options.loss_type == "nll";
  Trainer trainer(tiny_model(architecture), options, supervised ? tiny_examples() : tiny_dataset());
  const std::string initial = trainer.policy().weights_digest();
  const Outcome outcome = trainer.train(supervised ? Callbacks() : Callbacks{tiny_reward});
  EXPECT_EQ(outcome.step, options.max_steps);
  EXPECT_NE(outcome.weights_digest, initial);
  return outcome.weights_digest;
}

void expect_cpu_digest(const std::string& architecture, const Options& options) {
  EXPECT_EQ(trained_digest(architecture, options, "cuda"),
            trained_digest(architecture, options, "cpu"));
}

TEST(CudaRun, TrainsSnowballToTheCpuDigest) { expect_cpu_digest("grug_moe", tiny_options()); }

TEST(CudaRun, TrainsSnowballToTheCpuDigestInBfloat16WithSplitGroups) {
  Options options = tiny_options();
  options.dtype = "bfloat16";
  options.top_p = 0.9;
  options.micro_batch_tokens = 32;
  options.gradient_checkpointing = true;
  expect_cpu_digest("grug_moe", options);
}

TEST(CudaRun, TrainsBiasesAndASoftmaxRouterToTheCpuDigest) {
  Options options = tiny_options();
  options.max_steps = 2;
  options.beta = 0.1;
  options.router_aux_loss_coef = 0.01;
  expect_cpu_digest("qwen2_moe", options);
}

TEST(CudaRun, TrainsOnSplitPacksOfExamplesToTheCpuDigest) {
  Options options = supervised_options();
  options.max_steps = 2;
  options.pack_tokens = 48;
  options.micro_batch_tokens = 32;
  options.router_aux_loss_coef = 0.01;
  expect_cpu_digest("qwen3_moe", options);
}

class CudaFamily : public testing::TestWithParam<std::tuple<const char*, const char*>> {};

TEST_P(CudaFamily, TrainsToTheCpuDigestWithSplitGroups) {
  Options options = tiny_options();
  options.max_steps = 1;
  options.dtype = std::get<1>(GetParam());
  options.micro_batch_tokens = 32;
  expect_cpu_digest(std::get<0>(GetParam()), options);
}

INSTANTIATE_TEST_SUITE_P(
    Own, CudaFamily,
    testing::Combine(testing::Values("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss",
                                     "glm4_moe", "deepseek_v3", "glm4_moe_lite", "gemma3_text"),
                     testing::Values("float32", "bfloat16")),
    [](const auto& one) {
      return fmt::format("{}_{}", std::get<0>(one.param), std::get<1>(one.param));
    });

TEST(CudaMemory, RefusesWhatPassesTheLimitAndCountsWhatIsFreed) {
  const auto device = make_device("cuda", 1);
  device->limit_memory(6000);
  Tensor held = device->empty(1, 1000);
  EXPECT_THAT([&] { device->empty(1, 1000); },
              testing::ThrowsMessage<RunError>(testing::HasSubstr("max_memory")));
  held = {};
  held = device->empty(1, 1200);
  EXPECT_EQ(device->memory_use().live, 4800);
  EXPECT_EQ(device->memory_use().peak, 4800);
}

}  // namespace
}  // namespace zerodrift::test
