// The quantised formats that checkpoints are released in. They are widened as they are read, and
// never written.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "model/config_reader.h"

namespace zerodrift {

struct Quantization {
  enum class Format : uint8_t {
    kNone,
    // NAME holds E4M3 values, and NAME_scale_inv a factor for each block of its last two axes. The
    // last block along an axis may be short.
    kFp8,
    // NAME_blocks is [..., groups, 16] and holds 32 E2M1 values a group, each byte's low half
    // first. NAME_scales holds an E8M0 factor for each group.
    kMxfp4,
  };

  Format format = Format::kNone;
  // The elements that share a factor.
  int64_t block_rows = 1;
  int64_t block_cols = 1;

  explicit operator bool() const { return format != Format::kNone; }
  const char* name() const { return format == Format::kFp8 ? "FP8" : "MXFP4"; }
};

// From a whole config.json. Throws InputError, naming it, for any other quantisation.
Quantization read_quantization(const ConfigReader& config);

// A tensor of some files as FP32 values, however they encode it.
class EncodedTensor {
 public:
  // Whether `files` hold the tensor `name`, plain or in the model's quantisation.
  static bool is_in(const TensorFiles& files, const std::string& name, const Quantization& model);

  // Throws InputError if it is missing, or if its scales are missing or do not fit it.
  EncodedTensor(const TensorFiles& files, const std::string& name, const Quantization& model);

  // Its own, which is kNone where a quantised model keeps a tensor plain.
  Quantization::Format format() const { return own_.format; }
  const Shape& shape() const { return shape_; }
  // The names in the files of its values and, if it is quantised, of its scales.
  const std::string& values() const { return values_; }
  const std::string& scales() const { return scales_; }
  // Whether every element is known to be a BF16 value.
  bool fits_bfloat16() const { return fits_bfloat16_; }

  // Reads elements from `first` on. A quantised one is its value times its factor, in FP32.
  void read(const TensorFiles& files, int64_t first, std::span<float> out) const;

 private:
  void check_scales(const TensorFiles& files) const;
  void read_unscaled(const TensorFiles& files, int64_t first, std::span<float> out) const;

  Quantization own_;
  std::string values_;
  std::string scales_;
  Shape shape_;
  bool fits_bfloat16_ = false;
};

}  // namespace zerodrift
