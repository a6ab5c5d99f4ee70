#include <bit>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "model/encoded_tensor.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/tensor_files.h"

namespace zerodrift::test {
namespace {

constexpr Quantization kFp8{Codebook::kE4m3, 2, 3};
constexpr Quantization kMxfp4{Codebook::kE2m1, 1, 32};

// The tensor "w", which must read the same from any element on.
std::vector<float> widened(const RawTensors& tensors, const Quantization& quantization) {
  const TempFolder folder;
  write_raw(folder.path(), tensors);
  const TensorFiles files(folder.path(), "model");
  const EncodedTensor tensor(files, "w", quantization);
  std::vector<float> values(element_count(tensor.shape()));
  tensor.read(files, 0, values);
  for (size_t first = 0; first < values.size(); ++first) {
    std::vector<float> some(std::min<size_t>(7, values.size() - first));
    tensor.read(files, static_cast<int64_t>(first), some);
    EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(some)),
                                   std::as_bytes(std::span(values).subspan(first, some.size()))));
  }
  return values;
}

std::string every_byte() {
  std::string bytes;
  for (int code = 0; code < 256; ++code) bytes += static_cast<char>(code);
  return bytes;
}

uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }

TEST(Quantization, EveryFp8CodeIsWidened) {
  const std::vector<float> values = widened(
      {{"w", {"F8_E4M3", {1, 256}, every_byte()}}, {"w_scale_inv", raw_floats({1, 1}, {1})}},
      {Codebook::kE4m3, 1, 256});
  // From 0 to 448, in steps that double with each binade after the subnormals and the first.
  float expected = 0;
  float step = 0x1p-9F;
  for (int code = 0; code < 127; ++code) {
    EXPECT_EQ(bits_of(values[code]), bits_of(expected)) << code;
    EXPECT_EQ(bits_of(values[code + 128]), bits_of(-expected)) << code;
    if (code >= 16 && code % 8 == 0) step *= 2;
    expected += step;
  }
  EXPECT_EQ(values[126], 448);
  EXPECT_TRUE(std::isnan(values[127]) && std::isnan(values[255]));
}

TEST(Quantization, EachFp8BlockHasItsFactorAndTheLastOnesAreShort) {
  const RawTensor ones = {"F8_E4M3", {2, 3, 4}, std::string(24, '\x38')};
  const std::vector<float> expected = {1,  1,  1,  2,  1,  1,  1,  2,  4,  4,  4,  8,
                                       16, 16, 16, 32, 16, 16, 16, 32, 64, 64, 64, 128};
  const std::string exponents = every_byte().substr(127, 8);
  for (const RawTensor& factors :
       {raw_floats({2, 2, 2}, {1, 2, 4, 8, 16, 32, 64, 128}), RawTensor{"U8", {2, 2, 2}, exponents},
        RawTensor{"F8_E8M0", {2, 2, 2}, exponents}}) {
    EXPECT_EQ(widened({{"w", ones}, {"w_scale_inv", factors}}, kFp8), expected) << factors.dtype;
  }
}

TEST(Quantization, EveryPairOfFp4CodesIsWidenedLowHalfFirst) {
  const std::vector<float> sizes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const std::vector<float> values =
      widened({{"w_blocks", {"U8", {2, 4, 2, 16}, every_byte()}},
               {"w_scales", {"U8", {2, 4, 2}, every_byte().substr(120, 16)}}},
              kMxfp4);
  for (int i = 0; i < 512; ++i) {
    const int code = i % 2 == 0 ? i / 2 % 16 : i / 2 / 16;
    const float size = std::ldexp(sizes[code % 8], i / 32 - 7);
    EXPECT_EQ(bits_of(values[i]), bits_of(code < 8 ? size : -size)) << i;
  }
}

TEST(Quantization, TheExtremeFp4FactorsAreSubnormalAndNotANumber) {
  const std::vector<float> values =
      widened({{"w_blocks", {"U8", {3, 1, 16}, std::string(48, '\x11')}},
               {"w_scales", {"U8", {3, 1}, {'\0', '\xFE', '\xFF'}}}},
              kMxfp4);
  EXPECT_EQ(values[0], 0x1p-128F);
  EXPECT_EQ(values[32], 0x1p126F);
  EXPECT_TRUE(std::isnan(values[64]));
}

TEST(Quantization, MissingOrMisshapenScalesAreNamed) {
  const auto refuses = [](const RawTensors& tensors, const Quantization& quantization,
                          const std::vector<std::string>& words) {
    expect_error([&] { widened(tensors, quantization); }, words);
  };
  const RawTensor fp8 = {"F8_E4M3", {3, 4}, std::string(12, '\0')};
  refuses({{"w", fp8}}, kFp8, {"w_scale_inv", "missing"});
  refuses({{"w", fp8}}, {}, {"F8_E4M3"});
  refuses({{"w", fp8}, {"w_scale_inv", raw_floats({1, 2}, {1, 1})}}, kFp8,
          {"w_scale_inv", "[1, 2]", "blocks of 2 x 3", "[2, 2]"});
  refuses({{"w", {"F8_E4M3", {12}, fp8.bytes}}}, kFp8, {"no matrix"});
  refuses({{"w", {"F8_E5M2", fp8.shape, fp8.bytes}}}, kFp8, {"F8_E5M2"});

  const RawTensor blocks = {"U8", {1, 2, 16}, std::string(32, '\0')};
  refuses({{"w_blocks", blocks}}, kMxfp4, {"w_scales", "missing"});
  refuses({{"w_blocks", blocks}}, {}, {"w is missing"});
  refuses({{"w_blocks", {"U8", {1, 4, 8}, blocks.bytes}}}, kMxfp4, {"w_blocks", "[1, 4, 8]"});
  refuses({{"w_blocks", blocks}, {"w_scales", {"U8", {2, 1}, "ab"}}}, kMxfp4,
          {"w_scales", "[2, 1]", "[1, 2]"});
  refuses({{"w_blocks", blocks}, {"w_scales", raw_floats({1, 2}, {1, 1})}}, kMxfp4,
          {"w_scales", "F32"});
}

TEST(Quantization, TheConfigGivesTheBlocksAndOtherSchemesAreRefusedByName) {
  const auto read = [](const std::string& keys) {
    const Json config = {{"text_config", {{"quantization_config", Json::parse(keys)}}}};
    return read_quantization({config, "config.json"});
  };
  EXPECT_EQ(read(R"({"quant_method": "fp8"})").block_rows, 128);
  EXPECT_EQ(read(R"({"quant_method": "fp8", "weight_block_size": [1, 32]})").block_cols, 32);
  expect_error([&] { read(R"({"quant_method": "compressed-tensors"})"); }, {"compressed-tensors"});
  for (const auto& [key, value] :
       std::map<std::string, std::string>{{"fmt", R"("e5m2")"},
                                          {"activation_scheme", R"("static")"},
                                          {"expert_dtype", R"("fp4")"},
                                          {"weight_block_size", "null"}}) {
    const std::string keys = fmt::format(R"({{"quant_method": "fp8", "{}": {}}})", key, value);
    expect_error([&] { read(keys); }, {key});
  }
}

// "w" is [3, 5] in blocks of 4, with the codes 0 to 14.
RawTensors nf4_tensors(const std::string& more_state = "") {
  const std::string state =
      R"({"quant_type": "nf4", "blocksize": 4, "shape": [3, 5])" + more_state + "}";
  return {{"w", {"U8", {8, 1}, "\x01\x23\x45\x67\x89\xAB\xCD\xE7"}},
          {"w.absmax", raw_floats({4}, {1, 2, 3, 4})},
          {"w.quant_map", raw_floats({16}, {kNf4Levels.begin(), kNf4Levels.end()})},
          {"w.quant_state.bitsandbytes__nf4", {"U8", {std::ssize(state)}, state}}};
}

TEST(Quantization, Nf4IsWidenedHighHalfFirstInBlocksThatRunOnThroughRows) {
  std::vector<float> expected;
  for (int i = 0; i < 15; ++i) expected.push_back(kNf4Levels[i] * static_cast<float>(1 + (i >> 2)));
  EXPECT_EQ(widened(nf4_tensors(), standard_nf4()), expected);

  RawTensors nested = nf4_tensors(R"(, "nested_blocksize": 3, "nested_offset": 0.5)");
  std::vector<float> levels(256);
  std::iota(levels.begin(), levels.end(), 0.0F);
  nested["w.absmax"] = {"U8", {4}, "\x01\x03\x05\x0E"};
  nested["w.nested_absmax"] = raw_floats({2}, {0.5, 0.25});
  nested["w.nested_quant_map"] = raw_floats({256}, levels);
  EXPECT_EQ(widened(nested, standard_nf4()), expected);
}

TEST(Quantization, AnNf4TensorThatDoesNotFitItsRecordIsRefused) {
  const auto refused = [](const std::string& name, std::optional<RawTensor> tensor,
                          const char* cause) {
    RawTensors tensors = nf4_tensors();
    tensors.erase(name);
    if (tensor) tensors[name] = *tensor;
    expect_error([&] { widened(tensors, standard_nf4()); }, {cause});
  };
  refused("w.absmax", std::nullopt, "w.absmax");
  refused("w.absmax", raw_floats({3}, {1, 2, 3}), "[4]");
  refused("w.absmax", RawTensor{"U8", {4}, "abcd"}, "nested_blocksize");
  refused("w.quant_map", raw_floats({16}, std::vector<float>(16)), "NF4's levels");
  refused("w.quant_state.bitsandbytes__nf4", std::nullopt, "quant_state");
  refused("w.quant_state.bitsandbytes__nf4", RawTensor{"U8", {1}, "{"}, "quant_state");
  refused("w", RawTensor{"U8", {7, 1}, "1234567"}, "7 bytes");
}

TEST(Quantization, Nf4TakesTheNearestLevelOfEachBlock) {
  std::vector<float> values = Dice(0).normal(3 * kNf4Block + 5);
  std::fill_n(values.begin() + kNf4Block, kNf4Block, 0.0F);
  const QuantizedValues quantized = quantize_nf4(values, 1);
  std::vector<float> rounded(values.size());
  quantized.dequantize(0, rounded);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const Range block = piece(i / kNf4Block, kNf4Block, std::ssize(values));
    float scale = 0;
    for (int64_t j = block.begin; j < block.end; ++j) scale = std::max(scale, std::abs(values[j]));
    const auto distance = [&](float level) { return std::abs(double{level} * scale - values[i]); };
    EXPECT_EQ(rounded[i], *std::ranges::min_element(kNf4Levels, {}, distance) * scale) << i;
  }
}

}  // namespace
}  // namespace zerodrift::test
