// Decoding through a graph, against the runtime that counts its calls.
#include <gtest/gtest.h>

#include "cuda/executor.h"
#include "generate/generator.h"
#include "kernels/cuda/make_cuda_device.h"
#include "kernels/mma.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

using executor::counts;

class StepGraphs : public testing::Test {
 protected:
  ~StepGraphs() override { executor::settings = {}; }

  // out = 2 * (in + shift), through a tensor of the step's own that has `spare_rows` more.
  std::vector<float> step(float shift, int64_t spare_rows = 0) {
    graph_->run([&] {
      const Tensor own = device_->empty(1 + spare_rows, 3).slice({0, 1});
      device_->add(in_, shift, ones_, own, Precision::kFloat32);
      device_->add({}, 2, own, out_, Precision::kFloat32);
    });
    return device_->to_host(out_);
  }

  std::shared_ptr<Device> device_ = make_device("cuda", 1);
  std::unique_ptr<StepGraph> graph_ = device_->make_step_graph();
  Tensor in_ = device_->from_host(std::array{1.0F, 2.0F, 3.0F}, 3);
  Tensor ones_ = device_->from_host(std::array{1.0F, 1.0F, 1.0F}, 3);
  Tensor out_ = device_->zeros(1, 3);
};

TEST_F(StepGraphs, UpdateOnlyTheNodesThatChange) {
  step(0);
  step(0);
  counts = {};
  EXPECT_EQ(step(0), (std::vector{2.0F, 4.0F, 6.0F}));
  EXPECT_EQ(counts.node_updates, 0);
  EXPECT_EQ(step(1), (std::vector{4.0F, 6.0F, 8.0F}));
  EXPECT_EQ(counts.node_updates, 1);
  EXPECT_EQ(counts.graph_launches, 2);
  EXPECT_EQ(counts.graph_nodes + counts.launches + counts.allocations, 0);
}

TEST_F(StepGraphs, FinishAStepThatOutgrowsTheWorkspaceLaunchByLaunch) {
  step(0);
  step(0);
  counts = {};
  EXPECT_EQ(step(1, 1000), (std::vector{4.0F, 6.0F, 8.0F}));
  EXPECT_EQ(counts.launches, 2);
  EXPECT_EQ(step(2, 1000), (std::vector{6.0F, 8.0F, 10.0F}));
  EXPECT_EQ(counts.graph_launches, 1);
}

TEST_F(StepGraphs, LetAStepReadItsOwnResultsAndKeepItsTensors) {
  Tensor kept;
  for (const float scale : {2.0F, 3.0F, 4.0F}) {
    graph_->run([&] {
      kept = device_->zeros(1, 3);
      device_->add(kept, scale, in_, kept, Precision::kFloat32);
      EXPECT_EQ(device_->to_host(kept)[1], 2 * scale);
    });
  }
  step(0);
  graph_ = nullptr;
  EXPECT_EQ(device_->to_host(kept)[2], 12);
}

TEST_F(StepGraphs, DropAStepThatThrowsAndGoOn) {
  step(0);
  const auto failing = [&] {
    device_->add({}, 9, in_, out_, Precision::kFloat32);
    throw std::out_of_range("stopped");
  };
  EXPECT_THROW(graph_->run(failing), std::out_of_range);
  EXPECT_EQ(device_->to_host(out_)[0], 2);
  EXPECT_EQ(step(1)[0], 4);
}

// The counts do not depend on what the kernels compute, so none runs.
TEST_F(StepGraphs, MakeASteadyDecodeTokenOneLaunchAndOneWait) {
  executor::settings.computes = false;
  executor::settings.multiprocessors = 132;
  const Path moe = tiny_model("qwen3_moe", R"({"num_hidden_layers": 48, "num_experts": 32,
      "num_experts_per_tok": 8, "head_dim": 16})");
  for (const Path& model : {moe, tiny_model("qwen3_5_moe_text"), tiny_model("deepseek_v3")}) {
    for (const Arithmetic arithmetic : {Arithmetic::kPortable, Arithmetic::kHopper}) {
      const Rig rig(model, in_mode(tiny_options(), "bfloat16"), make_cuda_device(arithmetic));
      const GeneratorLimits limits{
          .rows = 512, .head_rows = 64, .sequences = 64, .pages = 200, .positions = 128};
      Generator generator(*rig.device, rig.model, Precision::kBfloat16, limits);
      for (int64_t i = 0; i < limits.sequences; ++i) {
        generator.submit(Tokens(20, 5), {.filter = {kTinyVocabulary}, .max_tokens = 30, .key = {i}},
                         rig.store.snapshot());
      }
      counts = {};
      for (int warm_up = 0; warm_up < 4; ++warm_up) generator.step();
      const int64_t kernels = counts.graph_nodes;
      counts = {};
      constexpr int64_t kSteps = 10;
      for (int i = 0; i < kSteps; ++i) ASSERT_EQ(generator.step().requests.size(), 64);
      SCOPED_TRACE(fmt::format("{} kernels in {}", kernels, name_of(arithmetic)));
      EXPECT_GT(kernels, 15 * rig.model.layers());
      EXPECT_EQ(counts.graph_launches, kSteps);
      EXPECT_EQ(counts.host_waits, kSteps);
      EXPECT_EQ(counts.pinned_copies, 2 * kSteps);
      EXPECT_EQ(counts.launches + counts.graph_nodes + counts.node_updates, 0);
      EXPECT_EQ(counts.allocations + counts.pageable_copies + counts.device_copies, 0);
    }
  }
}

}  // namespace
}  // namespace zerodrift::test
