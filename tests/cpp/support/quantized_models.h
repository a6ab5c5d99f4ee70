// Tiny models whose rows are whole groups, so that their projections stay quantised.
#pragma once

#include "support/dice.h"
#include "support/models.h"
#include "support/rig.h"
#include "support/tensor_files.h"

namespace zerodrift::test {

// A model folder, and the options under which its frozen base is in `codebook`. NF4 is asked for,
// and the others are in the files.
class QuantizedModel : public TempFolder {
 public:
  explicit QuantizedModel(Codebook codebook)
      : TempFolder(
            tiny_model(codebook == Codebook::kE2m1 ? "gpt_oss" : "qwen3_moe",
                       R"({"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 24,
                                  "num_hidden_layers": 2, "layer_types": null})")) {
    options.max_steps = 2;
    options.max_completion_length = 5;
    if (codebook == Codebook::kNf4) {
      options.quantize_base = "nf4";
      return;
    }
    RawTensors tensors = read_raw(path());
    for (const auto& [name, tensor] : RawTensors(tensors)) {
      if (codebook == Codebook::kE4m3 && name.ends_with("_proj.weight")) to_fp8(tensors, name);
      if (codebook == Codebook::kE2m1 && name.ends_with("_proj")) to_mxfp4(tensors, name);
    }
    write_raw(path(), tensors);
    Json config = read_json(path() / "config.json");
    config["quantization_config"] = {
        {"quant_method", codebook == Codebook::kE4m3 ? "fp8" : "mxfp4"},
        {"weight_block_size", {16, 16}}};
    write_json(path() / "config.json", config);
  }

  Options options = with_adapters(tiny_options());

 private:
  RawTensor bytes(const char* dtype, const Shape& shape, const std::function<int64_t()>& draw) {
    RawTensor tensor{dtype, shape, std::string(element_count(shape), '\0')};
    for (char& byte : tensor.bytes) byte = static_cast<char>(draw());
    return tensor;
  }

  void to_fp8(RawTensors& tensors, const std::string& name) {
    const Shape shape = tensors[name].shape;
    const Shape grid = {ceil_div(shape[0], 16), ceil_div(shape[1], 16)};
    tensors[name] =
        bytes("F8_E4M3", shape, [&] { return dice_.between(0, 126) + dice_.pick({0, 128}); });
    tensors[name + "_scale_inv"] = raw_floats(grid, dice_.normal(element_count(grid), 0.002));
  }

  void to_mxfp4(RawTensors& tensors, const std::string& name) {
    const Shape shape = tensors.extract(name).mapped().shape;  // [experts, inputs, outputs]
    Shape groups = {shape[0], shape[2], shape[1] / 32};
    tensors[name + "_scales"] = bytes("U8", groups, [&] { return dice_.between(121, 124); });
    groups.push_back(16);
    tensors[name + "_blocks"] = bytes("U8", groups, [&] { return dice_.between(0, 255); });
  }

  Dice dice_{0};
};

// Writes the base alone, in FP32, with the values that it has under the model's options.
inline void write_widened(const QuantizedModel& model, const Path& folder) {
  Options plain;
  plain.quantize_base = model.options.quantize_base;
  Policy(model.path(), plain).save(folder);
}

}  // namespace zerodrift::test
