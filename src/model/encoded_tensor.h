// A tensor of some files, however they encode it.
//
// FP8: NAME holds E4M3 values, and NAME_scale_inv a scale for each block of its last two axes. The
// last block along an axis may be short.
// MXFP4: NAME_blocks is [..., groups, 16] and holds 32 E2M1 values a group, each byte's low half
// first. NAME_scales holds an E8M0 scale for each group.
// NF4: NAME holds the codes, each byte's high half first, and NAME.absmax a scale for each block.
// NAME.quant_state.bitsandbytes__nf4 is JSON, with the shape. The scales may be quantised in turn.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "model/quantization.h"
#include "tensor/host_values.h"

namespace zerodrift {

class EncodedTensor {
 public:
  // Whether `files` hold the tensor `name`, plain or in the model's quantisation.
  static bool is_in(const TensorFiles& files, const std::string& name, const Quantization& model);

  // Throws InputError if it is missing, or if its scales are missing or do not fit it.
  EncodedTensor(const TensorFiles& files, const std::string& name, const Quantization& model);

  // Its own, which is none where a quantised model keeps a tensor plain.
  Coding coding() const { return own_ ? own_.coding(shape_.back()) : Coding(); }
  const Shape& shape() const { return shape_; }
  // The names in the files of its values, and of all else that belongs to them.
  const std::string& values() const { return values_; }
  const std::vector<std::string>& companions() const { return companions_; }
  // Whether every element is known to be a BF16 value.
  bool fits_bfloat16() const { return fits_bfloat16_; }

  // Reads elements from `first` on, in FP32.
  void read(const TensorFiles& files, int64_t first, std::span<float> out) const;
  // The elements are whole groups, and begin at an even index.
  QuantizedValues read_quantized(const TensorFiles& files, Range elements) const;

 private:
  // Double quantisation: a scale is levels[its byte] * the scale of its block of scales + offset.
  struct NestedScales {
    int64_t block = 0;
    float offset = 0;
  };

  void open_grid_scales(const TensorFiles& files, const std::string& name);
  void open_nf4(const TensorFiles& files);
  // Notes the tensor as one of this one's. Throws InputError if it is missing or misshapen.
  const TensorFiles::Entry& companion(const TensorFiles& files, const std::string& name,
                                      const Shape& shape);
  // Where an element's scale lies among the stored ones.
  int64_t scale_index(int64_t element) const;
  std::vector<float> read_scales(const TensorFiles& files, Range range) const;

  Quantization own_;
  std::string values_;
  std::vector<std::string> companions_;  // the scales come first
  Shape shape_;
  std::optional<NestedScales> nested_;
  bool fits_bfloat16_ = false;
};

}  // namespace zerodrift
