// A frozen base that stays quantised, and loading in pieces.
#include <gmock/gmock.h>

#include "executor/cluster.h"
#include "kernels/mma.h"
#include "model/adapter_config.h"
#include "support/errors.h"
#include "support/quantized_models.h"

namespace zerodrift::test {
namespace {

class QuantizedBase : public testing::TestWithParam<Codebook> {
 protected:
  const QuantizedModel model{GetParam()};
};

TEST_P(QuantizedBase, StaysPackedAndTrainsToTheBitsOfItsWidenedCopy) {
  const TempFolder widened;
  write_widened(model, widened.path());
  for (const char* mode : {"float32", "bfloat16", "hopper"}) {
    Options options = in_mode(model.options, mode);
    options.beta = 0.1;
    const auto device = [&] { return make_device("cpu", 2, arithmetic_of(options.arithmetic)); };
    Rig packed(model.path(), options, device());
    const auto coding_of = [&](const char* name) {
      return packed.store.snapshot()->weights[packed.id_of(name)].matrix.coding;
    };
    EXPECT_EQ(coding_of("model.layers.1.mlp.experts.1.up_proj.weight").codebook, GetParam());
    for (const char* name : {"model.layers.1.mlp.gate.weight", "model.embed_tokens.weight"}) {
      EXPECT_FALSE(coding_of(name)) << name;
    }
    options.quantize_base.reset();
    const Dataset prompts = tiny_dataset({5, 70, 3});
    EXPECT_EQ(packed.train(prompts).digests,
              Rig(widened.path(), options, device()).train(prompts).digests)
        << mode;
  }
}

TEST_P(QuantizedBase, GivesOneRunOverRanksAndAResume) {
  const Job whole(model.options, model.path());
  const std::string digest = whole.train().weights_digest;
  Job parted(model.options, model.path());
  parted.options.stop_after_steps = 1;
  train_on({.ranks = 3, .expert_parallel = 2, .sampler_ranks = 1, .sampler_expert_parallel = 1},
           parted);
  parted.options.stop_after_steps.reset();
  EXPECT_EQ(parted.resume().weights_digest, digest);
  // The adapter knows how its base is to be read.
  EXPECT_EQ(Policy(parted.options.output_dir / Path("final")).weights_digest(), digest);
}

TEST_P(QuantizedBase, TakesTheMemoryThatThePlanSaysWithOrWithoutItsFiles) {
  const Rig rig(model.path(), model.options);
  const auto planned = [&] {
    return Planner(rig.model, *rig.device, rig.options, model.path()).loading().tensor_peak;
  };
  const int64_t with_files = planned();
  const auto device = make_device("cpu", 1);
  const PolicyStore store(device, rig.model, model.path(), Precision::kFloat32, false, 2);
  int64_t widest = 0;
  for (const Parameter& parameter : rig.model.parameters())
    widest = std::max(widest, 4 * parameter.size());
  EXPECT_EQ(with_files, device->memory_use().live + widest);
  std::filesystem::remove(model / "model.safetensors");
  EXPECT_EQ(planned(), with_files);
}

INSTANTIATE_TEST_SUITE_P(Codebooks, QuantizedBase,
                         testing::Values(Codebook::kNf4, Codebook::kE4m3, Codebook::kE2m1),
                         [](const auto& one) { return Quantization{one.param}.name(); });

TEST(QuantizeBase, NeedsAdaptersToTrainAndMustAgreeWithAStoredOne) {
  const QuantizedModel model(Codebook::kNf4);
  Job full(tiny_options(), model.path());
  full.options.quantize_base = "nf4";
  expect_error([&] { full.train(); }, {"quantize_base", "lora_r"});

  const TempFolder adapter;
  Policy(model.path(), model.options).save(adapter.path());
  Options none;
  none.quantize_base = "none";
  expect_error([&] { Policy(adapter.path(), none); },
               {"quantize_base is none", "trained with nf4"});
  std::filesystem::remove(adapter / "base_model.json");
  EXPECT_NE(Policy(adapter.path(), none).weights_digest(),
            Policy(adapter.path(), model.options).weights_digest());
}

TEST(QuantizeBase, RequantisesFp8ButLeavesMxfp4) {
  for (const auto& [stored, expected] :
       {std::pair{Codebook::kE4m3, Codebook::kNf4}, {Codebook::kE2m1, Codebook::kE2m1}}) {
    QuantizedModel model(stored);
    model.options.quantize_base = "nf4";
    const Rig rig(model.path(), model.options);
    const Weights& weights = rig.store.snapshot()->weights;
    EXPECT_EQ(
        weights[rig.id_of("model.layers.0.mlp.experts.0.down_proj.weight")].matrix.coding.codebook,
        expected);
    EXPECT_EQ(weights[rig.id_of("model.layers.0.self_attn.q_proj.weight")].matrix.coding.codebook,
              Codebook::kNf4);
  }
}

// Pieces end within leaves, and NF4's blocks run on from one row into the next.
TEST(Concurrency, AParameterOfSeveralPiecesLoadsAsIfItWereWhole) {
  const Path folder = tiny_model(
      "llama", R"({"hidden_size": 72, "intermediate_size": 14700, "num_hidden_layers": 1})");
  for (const char* quantize : {"none", "nf4"}) {
    Options options;
    options.quantize_base = quantize;
    const Model model = read_model(folder, options);
    const auto device = make_device("cpu", 2);
    const PolicyStore store(device, model, folder, Precision::kFloat32, false, 3);
    store.with_master([&](const MasterWeights& master) {
      for (const ParameterId id : model.parameters_of(0)) {
        const Tensor whole = master.value(id);
        EXPECT_EQ(master.digest_of(id), device->digests({&whole, 1}).front());
        if (!model.parameters()[id].is_matrix()) continue;
        const Packing packing{
            whole, device->empty_packed(whole.rows(), whole.cols(), WeightFormat::kFloat32)};
        device->pack({&packing, 1});
        const Tensor x = device->from_host(Dice(id).normal(whole.cols()), whole.cols());
        const std::array products = {
            Product{x, &packing.target, device->empty(1, whole.rows())},
            Product{x, &store.snapshot()->weights[id].matrix, device->empty(1, whole.rows())}};
        device->linear(products, Precision::kFloat32);
        EXPECT_EQ(device->to_host(products[0].y), device->to_host(products[1].y));
      }
    });
  }
}

}  // namespace
}  // namespace zerodrift::test
