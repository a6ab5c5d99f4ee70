// What `cuda` must do, whether its kernels run on a GPU or under the executor.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cuda/gpu_cases.h"
#include "cuda/gpu_runs.h"
#include "kernels/cuda/make_cuda_device.h"
#include "kernels/mma_probe.h"
#include "support/models.h"
#include "support/quantized_models.h"

namespace zerodrift::test {
namespace {

// The index of a case, and whether it runs on tensor cores.
class CudaKernel : public testing::TestWithParam<std::pair<size_t, bool>> {
 public:
  static std::vector<ParamType> all() {
    std::vector<ParamType> cases;
    for (size_t i = 0; i < gpu_cases().size(); ++i) {
      cases.emplace_back(i, false);
      if (gpu_cases()[i].multiplies) cases.emplace_back(i, true);
    }
    return cases;
  }
};

TEST_P(CudaKernel, GivesTheReferenceBits) {
  const auto [index, native] = GetParam();
  EXPECT_EQ(difference_on_cuda(gpu_cases()[index],
                               native ? nearest_arithmetic(*make_cuda_device(Arithmetic::kHopper))
                                      : Arithmetic::kPortable),
            "");
}

INSTANTIATE_TEST_SUITE_P(Table, CudaKernel, testing::ValuesIn(CudaKernel::all()),
                         [](const auto& one) {
                           return fmt::format("{}{}", gpu_cases()[one.param.first].name,
                                              one.param.second ? "_native" : "");
                         });

TEST(CudaRun, TrainsSnowballToTheCpuDigest) {
  expect_cpu_digest(tiny_model("grug_moe"), tiny_options());
}

TEST(CudaRun, TrainsSnowballToTheCpuDigestInBfloat16WithSplitGroups) {
  Options options = tiny_options();
  options.dtype = "bfloat16";
  options.top_p = 0.9;
  options.micro_batch_tokens = 32;
  options.gradient_checkpointing = true;
  expect_cpu_digest(tiny_model("grug_moe"), options);
}

// Its heads are wide enough for the decoding kernel.
TEST(CudaRun, TrainsSnowballOnTensorCoresToTheEmulatorsDigest) {
  Options options = in_mode(tiny_options(), "native");
  options.max_steps = 2;
  options.max_completion_length = 6;
  options.micro_batch_tokens = 64;
  expect_cpu_digest(tiny_model("grug_moe", R"({"head_dim": 8, "num_hidden_layers": 2})"), options);
}

TEST(CudaRun, TrainsAdaptersOnTensorCoresToTheEmulatorsDigest) {
  Options options = in_mode(with_adapters(tiny_options()), "native");
  options.max_steps = 2;
  options.prompts_per_step = 1;
  options.max_completion_length = 4;
  expect_cpu_digest(tiny_model("gpt_oss"), options);
}

TEST(CudaRun, TrainsAdaptersOnAQuantisedBaseToTheCpuDigest) {
  for (const auto& [codebook, mode] : {std::pair{Codebook::kNf4, "native"},
                                       {Codebook::kE2m1, "bfloat16"},
                                       {Codebook::kE4m3, "float32"}}) {
    const QuantizedModel model(codebook);
    Options options = in_mode(model.options, mode);
    options.max_steps = options.prompts_per_step = 1;
    options.max_completion_length = 3;
    expect_cpu_digest(model.path(), options);
  }
}

TEST(CudaRun, TrainsBiasesAndASoftmaxRouterToTheCpuDigest) {
  Options options = tiny_options();
  options.max_steps = 2;
  options.beta = 0.1;
  options.router_aux_loss_coef = 0.01;
  expect_cpu_digest(tiny_model("qwen2_moe"), options);
}

TEST(CudaRun, TrainsOnSplitPacksOfExamplesToTheCpuDigest) {
  Options options = supervised_options();
  options.max_steps = 2;
  options.pack_tokens = 48;
  options.micro_batch_tokens = 32;
  options.router_aux_loss_coef = 0.01;
  expect_cpu_digest(tiny_model("qwen3_moe"), options);
}

class CudaFamily : public testing::TestWithParam<std::tuple<const char*, const char*>> {};

TEST_P(CudaFamily, TrainsToTheCpuDigestWithSplitGroups) {
  Options options = tiny_options();
  options.max_steps = 1;
  options = in_mode(options, std::get<1>(GetParam()));
  options.micro_batch_tokens = 32;
  expect_cpu_digest(tiny_model(std::get<0>(GetParam())), options);
}

INSTANTIATE_TEST_SUITE_P(
    Own, CudaFamily,
    testing::Combine(testing::Values("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss",
                                     "glm4_moe", "deepseek_v3", "glm4_moe_lite", "gemma3_text"),
                     testing::Values("float32", "bfloat16", "native")),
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
