// The forms in which models are released: their layouts, wrappers and quantised tensors.
#include <gmock/gmock.h>

#include "base/text.h"
#include "model/exported_config.h"
#include "model/storage.h"
#include "support/errors.h"
#include "support/models.h"
#include "support/rig.h"
#include "support/tensor_files.h"

namespace zerodrift::test {
namespace {

ParameterId id_named(const Model& model, const std::string& name) {
  const Parameters& all = model.parameters();
  return static_cast<ParameterId>(std::ranges::find(all, name, &Parameter::name) - all.begin());
}

std::vector<float> loaded(const Path& folder, const std::string& name) {
  const Model model = Model::read(folder);
  const TensorFiles files(folder, "model");
  const ParameterId id = id_named(model, name);
  std::vector<float> values(model.parameters().at(id).size());
  Storage(model, files).read(files, id, 0, values);
  return values;
}

bool is_narrow(const Path& folder, const std::string& name) {
  const Model model = Model::read(folder);
  return stored_forms(model, folder).at(id_named(model, name)).bfloat16;
}

// A copy of a model with changes to its tensors and its config.
class Release : public TempFolder {
 public:
  Release(const Path& model, const std::string& keys,
          const std::function<void(RawTensors&)>& change)
      : TempFolder(model) {
    RawTensors tensors = read_raw(path());
    change(tensors);
    write_raw(path(), tensors);
    Json config = read_json(model / "config.json");
    config.merge_patch(Json::parse(keys));
    put_file(path() / "config.json", config.dump());
  }
};

TEST(Released, AConvolutionIsHeldTapByTap) {
  const std::string name = "model.layers.0.linear_attn.conv1d.weight";
  const auto [shape, stored] = read_all(tiny_model("qwen3_5_text")).at(name);
  ASSERT_EQ(shape, (Shape{48, 1, 4}));
  const std::vector<float> held = loaded(tiny_model("qwen3_5_text"), name);
  for (size_t i = 0; i < held.size(); ++i) EXPECT_EQ(held[i], stored[i % 48 * 4 + i / 48]);
}

TEST(Released, GptOssExpertsAreTransposedWithGateAndUpInTurn) {
  const Path folder = tiny_model("gpt_oss");
  const std::string experts = "model.layers.1.mlp.experts.";
  const Tensors tensors = read_all(folder);
  const auto& [shape, weights] = tensors.at(experts + "gate_up_proj");
  const auto& [bias_shape, biases] = tensors.at(experts + "gate_up_proj_bias");
  ASSERT_EQ(shape, (Shape{5, 19, 46}));
  ASSERT_EQ(bias_shape, (Shape{5, 46}));
  const std::vector<float> up = loaded(folder, experts + "3.up_proj.weight");
  const std::vector<float> up_bias = loaded(folder, experts + "3.up_proj.bias");
  for (int out = 0; out < 23; ++out) {
    EXPECT_EQ(up_bias[out], biases[3 * 46 + 2 * out + 1]);
    for (int in = 0; in < 19; ++in)
      EXPECT_EQ(up[out * 19 + in], weights[(3 * 19 + in) * 46 + 2 * out + 1]);
  }
}

TEST(Released, ANewModelHasALiveConvolutionAndGainsOfOne) {
  const TempFolder folder;
  create_model(folder.path(), tiny_config("qwen3_5_text"), 0);
  const auto count = [&](const char* name, float value) {
    return std::ranges::count(loaded(folder.path(), std::string("model.layers.0.") + name), value);
  };
  EXPECT_EQ(count("linear_attn.conv1d.weight", 0), 0);
  EXPECT_EQ(count("input_layernorm.weight", 0), 19);  // it acts as 1 + w
  EXPECT_EQ(count("linear_attn.norm.weight", 1), 7);
}

TEST(Released, AWrapperIsSavedWithItsUnusedBytesItsProcessorAndItsDtypes) {
  const RawTensors unused = {{"model.visual.mask", {"BOOL", {3}, {1, 0, 1}}},
                             {"model.visual.rotary_emb.inv_freq", {"F16", {1}, "ab"}},
                             {"mtp.fc.weight", {"F64", {1}, "12345678"}}};
  Json config = {
      {"model_type", "qwen3_5"},
      {"text_config", Json::parse(tiny_config("qwen3_5_text", R"({"dtype": "float32"})"))},
      {"vision_config", {{"torch_dtype", "float16"}}}};
  const TempFolder source;
  RawTensors tensors = unused;
  for (const auto& [name, tensor] : read_raw(tiny_model("qwen3_5_text")))
    tensors["model.language_model." + name.substr(6)] = tensor;
  write_raw(source.path(), tensors);
  put_file(source / "config.json", config.dump());
  put_file(source / "preprocessor_config.json", "{}");

  const TempFolder saved;
  Policy(source.path()).save(saved.path());
  EXPECT_TRUE(read_raw(saved.path()) == tensors);
  const TensorFiles before(source.path(), "model");
  EXPECT_TRUE(same_tensor(before, "mtp.fc.weight", {saved.path(), "model"}, "mtp.fc.weight"));

  Policy(source.path()).save(saved.path(), "bfloat16");
  for (const auto& [name, tensor] : unused) EXPECT_TRUE(read_raw(saved.path()).at(name) == tensor);
  config["text_config"]["dtype"] = config["vision_config"]["torch_dtype"] = "bfloat16";
  config["tie_word_embeddings"] = true;
  EXPECT_EQ(read_json(saved / "config.json"), config);
  EXPECT_EQ(read_file(saved / "preprocessor_config.json"), "{}");
  Policy(tiny_model("llama")).save(saved.path());
  EXPECT_FALSE(std::filesystem::exists(saved / "preprocessor_config.json"));
}

TEST(Released, ASavedConfigNeedsNoneOfTheRepositorysOwnCode) {
  const auto saved = [](const char* config) { return exported_config(Json::parse(config)); };
  EXPECT_EQ(saved(R"({"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}})"),
            Json({{"model_type", "deepseek_v3"}}));
  EXPECT_TRUE(saved(R"({"auto_map": {"AutoConfig": "a/b--own.Config"}})").contains("auto_map"));
}

TEST(Released, ASavedWrapperSaysItselfWhetherItIsTied) {
  Json config = {{"text_config", {{"tie_word_embeddings", true}}}};
  EXPECT_EQ(exported_config(config)["tie_word_embeddings"], true);
  config["tie_word_embeddings"] = false;
  EXPECT_EQ(exported_config(config), config);
}

TEST(Released, TargetsThatLeaveAKindOfLayerFrozenGetANotice) {
  const auto notices = [](const char* family, std::vector<std::string> targets) {
    const AdapterSpec adapter{.rank = 2, .targets = std::move(targets)};
    return format_list(Model(tiny_config(family), "the config", adapter).spec().notices);
  };
  using testing::HasSubstr;
  EXPECT_THAT(notices("qwen3_5_text", {"q_proj", "up_proj"}), HasSubstr("recurrent layers"));
  EXPECT_EQ(notices("qwen3_5_text", {"q_proj", "out_proj"}), "");
  EXPECT_EQ(notices("qwen3_5_text", {"up_proj"}), "");
  EXPECT_THAT(notices("gpt_oss", {"all-linear"}), HasSubstr("routed experts frozen"));
  EXPECT_EQ(notices("gpt_oss", {"all-linear", "experts.down_proj"}), "");
}

TEST(Released, OnlyTheLayersThatPredictFurtherTokensAreCarried) {
  const auto load = [](const char* name, const char* keys) {
    const Release model(tiny_model("glm4_moe"), keys,
                        [&](RawTensors& tensors) { tensors[name] = raw_floats({1}, {1}); });
    const Policy policy(model.path());
  };
  load("model.layers.3.enorm.weight", R"({"num_nextn_predict_layers": 2})");
  expect_error([&] { load("model.layers.3.enorm.weight", "{}"); }, {"model.layers.3.enorm"});
  expect_error([&] { load("model.layers.20.enorm.weight", "{}"); }, {"model.layers.20.enorm"});
}

TEST(Released, AnFp8ModelIsSavedWidenedWithItsUnusedLayer) {
  const std::string used = "model.layers.0.mlp.up_proj.weight";
  const std::string unused = "model.layers.2.mlp.up_proj.weight";
  const auto with_code = [&](char code) {
    return [&, code](RawTensors& tensors) {
      for (const std::string& name : {used, unused}) {
        tensors[name] = {"F8_E4M3", {23, 19}, std::string(size_t{23} * 19, code)};
        tensors[name + "_scale_inv"] = raw_floats({2, 1}, {0.1F, 3});
      }
    };
  };
  const char* keys = R"({"dtype": "bfloat16",
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]}})";
  const Release model(tiny_model("deepseek_v3"), keys, with_code('\x3C'));  // 1.5
  const TempFolder saved;
  Policy(model.path()).save(saved.path());

  Tensors expected = read_all(tiny_model("deepseek_v3"));
  std::vector<float> values(size_t{16} * 19, 1.5F * 0.1F);
  values.resize(size_t{23} * 19, 4.5F);
  expected[used] = expected[unused] = {{23, 19}, values};
  EXPECT_TRUE(read_all(saved.path()) == expected);
  EXPECT_FALSE(read_json(saved / "config.json").contains("quantization_config"));

  EXPECT_FALSE(is_narrow(model.path(), used));
  std::filesystem::remove(model / "model.safetensors");
  EXPECT_FALSE(is_narrow(model.path(), used));
  EXPECT_TRUE(is_narrow(model.path(), "lm_head.weight"));

  const Release spoiled(tiny_model("deepseek_v3"), keys, with_code('\x7F'));
  expect_error([&] { Policy(spoiled.path()); }, {used, "NaN"});
}

TEST(Released, Mxfp4ExpertsAreSavedTransposedAndAreHeldInBfloat16) {
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  const std::string gate = "model.layers.0.mlp.experts.1.gate_proj.weight";
  // Each output has a factor of its own, and the inputs are 1 and 1.5 in turn.
  std::string scales;
  for (int row = 0; row < 5 * 6; ++row) scales += static_cast<char>(100 + row);
  const Release model(tiny_model("gpt_oss", R"({"hidden_size": 32, "intermediate_size": 3})"),
                      R"({"quantization_config": {"quant_method": "mxfp4"}})",
                      [&](RawTensors& tensors) {
                        tensors.erase(name);
                        tensors[name + "_blocks"] = {"U8", {5, 6, 1, 16}, std::string(480, '\x32')};
                        tensors[name + "_scales"] = {"U8", {5, 6, 1}, scales};
                      });
  const TempFolder saved;
  Policy(model.path()).save(saved.path());
  const auto [shape, values] = read_all(saved.path()).at(name);
  ASSERT_EQ(shape, (Shape{5, 32, 6}));
  for (int i = 0; i < 5 * 32 * 6; ++i) {
    EXPECT_EQ(values[i], std::ldexp(i / 6 % 2 == 0 ? 1.0F : 1.5F, i / 192 * 6 + i % 6 - 27)) << i;
  }
  EXPECT_TRUE(is_narrow(model.path(), gate));
  std::filesystem::remove(model / "model.safetensors");
  EXPECT_TRUE(is_narrow(model.path(), gate));
  EXPECT_FALSE(is_narrow(model.path(), "lm_head.weight"));
}

TEST(Released, PeftsTargetsPassOverGptOssExpertsWithANotice) {
  const auto adapted = [](std::vector<std::string> targets) {
    const Model model =
        Model::read(tiny_model("gpt_oss"), {.rank = 1, .targets = std::move(targets)});
    return std::pair(std::ssize(model.adapters().all()), std::ssize(model.spec().notices));
  };
  using Counts = std::pair<int64_t, int64_t>;
  EXPECT_EQ(adapted({}), Counts(12, 0));
  EXPECT_EQ(adapted({"all-linear"}), Counts(8, 1));
  EXPECT_EQ(adapted({"q_proj", "up_proj"}), Counts(2, 1));
  EXPECT_EQ(adapted({"all-linear", "1.mlp.experts.down_proj"}), Counts(9, 0));
  expect_error([&] { adapted({"down_proj"}); }, {"experts.down_proj"});
}

}  // namespace
}  // namespace zerodrift::test
