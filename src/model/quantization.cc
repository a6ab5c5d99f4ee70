#include "model/quantization.h"

#include <numeric>

#include "base/text.h"
#include "tensor/host_values.h"

namespace zerodrift {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";
constexpr int64_t kMxfp4Group = 32;

Quantization read_fp8(const ConfigReader& section) {
  section.support_only("fmt", {R"("e4m3")"});
  section.support_only("activation_scheme", {R"("dynamic")"});
  section.support_only("expert_dtype", {R"("fp8")"});
  section.support_only("scale_fmt", {R"("float")", R"("ue8m0")"});
  const std::vector<int64_t> block = section.mentions("weight_block_size")
                                         ? section.integers("weight_block_size")
                                         : std::vector<int64_t>{128, 128};
  if (block.size() != 2 || block[0] == 0 || block[1] == 0) {
    section.refuse("weight_block_size must be two numbers above 0: only block FP8 is supported");
  }
  return {Codebook::kE4m3, block[0], block[1]};
}

Quantization read_bitsandbytes(const ConfigReader& section) {
  const std::string type =
      section.flag("load_in_4bit", false) ? section.text("bnb_4bit_quant_type", "fp4") : "int8";
  if (type == "nf4") return standard_nf4();
  section.refuse(fmt::format(
      "of bitsandbytes' formats only nf4 is supported, not {}; use the unquantised model with "
      "quantize_base nf4",
      type));
}

}  // namespace

const char* Quantization::name() const {
  if (codebook == Codebook::kE4m3) return "FP8";
  return codebook == Codebook::kE2m1 ? "MXFP4" : "NF4";
}

Coding Quantization::coding(int64_t cols) const {
  if (!*this) return {};
  return {codebook,
          static_cast<int32_t>(std::gcd(std::gcd(cols, block_cols), Coding::kLargestGroup))};
}

Quantization standard_nf4() { return {Codebook::kNf4, 1, kNf4Block}; }

Quantization read_quantization(const ConfigReader& config) {
  // Like transformers, this looks in a wrapper's text_config too.
  const ConfigReader owner = config.has(kQuantizationKey) ? config : config.section("text_config");
  if (!owner.has(kQuantizationKey)) return {};
  const ConfigReader section = owner.section(kQuantizationKey);
  const std::string method = section.text("quant_method", "unnamed");
  if (method == "mxfp4") return {Codebook::kE2m1, 1, kMxfp4Group};
  if (method == "fp8") return read_fp8(section);
  if (method == "bitsandbytes") return read_bitsandbytes(section);
  config.refuse(fmt::format(
      "quantisation ({}) is not supported, only fp8, mxfp4 and bitsandbytes' nf4 are; use the "
      "unquantised model",
      method));
}

}  // namespace zerodrift
