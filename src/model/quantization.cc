#include "model/quantization.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/check.h"
#include "base/text.h"

namespace zerodrift {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";
constexpr int64_t kMxfp4Group = 32;

// A sign, then an exponent, then a mantissa, with subnormals and without infinities.
float small_float(int code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int mantissa =
      (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const float size =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return (code >> (exponent_bits + mantissa_bits)) != 0 ? -size : size;
}

template <typename Decode>
std::array<float, 256> table_of(const Decode& decode) {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) values[code] = decode(code);
  return values;
}

std::vector<uint8_t> read_codes(const TensorFiles& files, const std::string& name, Range range) {
  const TensorFiles::Entry& entry = files.entries().at(name);
  ZD_CHECK(range.end <= entry.bytes);
  std::vector<uint8_t> codes(range.size());
  entry.file->read(entry.offset + range.begin, std::as_writable_bytes(std::span(codes)));
  return codes;
}

// A factor of one byte is a power of two (E8M0), whichever type the header calls it.
bool is_e8m0(const std::string& dtype) { return dtype == "U8" || dtype == "F8_E8M0"; }

std::vector<float> read_factors(const TensorFiles& files, const std::string& name, Range range) {
  static const auto kE8m0 =
      table_of([](int code) { return code == 255 ? NAN : std::ldexp(1.0F, code - 127); });
  std::vector<float> factors(range.size());
  if (is_e8m0(files.entries().at(name).dtype)) {
    std::ranges::transform(read_codes(files, name, range), factors.begin(),
                           [](uint8_t code) { return kE8m0[code]; });
  } else {
    files.read(name, range.begin, factors);
  }
  return factors;
}

bool has_mxfp4(const TensorFiles& files, const std::string& name, const Quantization& model) {
  return model.format == Quantization::Format::kMxfp4 && files.contains(name + "_blocks");
}

}  // namespace

Quantization read_quantization(const ConfigReader& config) {
  // Like transformers, this looks in a wrapper's text_config too.
  const ConfigReader owner = config.has(kQuantizationKey) ? config : config.section("text_config");
  if (!owner.has(kQuantizationKey)) return {};
  const ConfigReader section = owner.section(kQuantizationKey);
  const std::string method = section.text("quant_method", "unnamed");
  if (method == "mxfp4") return {Quantization::Format::kMxfp4, 1, kMxfp4Group};
  if (method != "fp8") {
    config.refuse(fmt::format(
        "quantisation ({}) is not supported, only fp8 and mxfp4 are; use the unquantised model",
        method));
  }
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
  return {Quantization::Format::kFp8, block[0], block[1]};
}

bool EncodedTensor::is_in(const TensorFiles& files, const std::string& name,
                          const Quantization& model) {
  return files.contains(name) || has_mxfp4(files, name, model);
}

EncodedTensor::EncodedTensor(const TensorFiles& files, const std::string& name,
                             const Quantization& model)
    : values_(has_mxfp4(files, name, model) ? name + "_blocks" : name) {
  const std::string folder = files.folder().string();
  if (!files.contains(values_)) fail("{}: the tensor {} is missing", folder, name);
  const TensorFiles::Entry& entry = files.entries().at(values_);
  shape_ = entry.shape;
  fits_bfloat16_ = entry.dtype == "BF16";
  if (values_ != name) {
    if (entry.dtype != "U8" || shape_.size() < 3 || shape_.back() != kMxfp4Group / 2) {
      fail("{}: the tensor {} is {} {}, but MXFP4 blocks are U8 [..., rows, groups, 16]", folder,
           values_, entry.dtype, format_shape(shape_));
    }
    shape_.pop_back();
    shape_.back() *= kMxfp4Group;
    scales_ = name + "_scales";
    fits_bfloat16_ = true;  // two significant bits, times a power of two
  } else if (model.format == Quantization::Format::kFp8 && entry.dtype == "F8_E4M3") {
    if (shape_.size() < 2) fail("{}: the tensor {} is FP8, but is no matrix", folder, name);
    scales_ = name + "_scale_inv";
  } else {
    return;
  }
  own_ = model;
  check_scales(files);
}

void EncodedTensor::check_scales(const TensorFiles& files) const {
  const std::string folder = files.folder().string();
  if (!files.contains(scales_)) {
    fail("{}: the tensor {} is {}, but its scales, {}, are missing", folder, values_, own_.name(),
         scales_);
  }
  const TensorFiles::Entry& entry = files.entries().at(scales_);
  Shape grid = shape_;
  grid.rbegin()[0] = ceil_div(grid.rbegin()[0], own_.block_cols);
  grid.rbegin()[1] = ceil_div(grid.rbegin()[1], own_.block_rows);
  if (entry.shape != grid) {
    fail("{}: the tensor {} has shape {}, but {} in blocks of {} x {} implies {}", folder, scales_,
         format_shape(entry.shape), format_shape(shape_), own_.block_rows, own_.block_cols,
         format_shape(grid));
  }
  if (own_.format == Quantization::Format::kMxfp4 && !is_e8m0(entry.dtype)) {
    fail("{}: the tensor {} is {}, but MXFP4 scales are U8", folder, scales_, entry.dtype);
  }
}

void EncodedTensor::read_unscaled(const TensorFiles& files, int64_t first,
                                  std::span<float> out) const {
  static const auto kE4m3 =
      table_of([](int code) { return (code & 127) == 127 ? NAN : small_float(code, 4, 3); });
  static const auto kE2m1 = table_of([](int code) { return small_float(code & 15, 2, 1); });
  const int64_t end = first + std::ssize(out);
  if (own_.format == Quantization::Format::kFp8) {
    std::ranges::transform(read_codes(files, values_, {first, end}), out.begin(),
                           [](uint8_t code) { return kE4m3[code]; });
    return;
  }
  const std::vector<uint8_t> pairs = read_codes(files, values_, {first / 2, ceil_div(end, 2)});
  for (int64_t i = first; i < end; ++i) {
    out[i - first] = kE2m1[pairs[i / 2 - first / 2] >> (4 * (i % 2))];
  }
}

void EncodedTensor::read(const TensorFiles& files, int64_t first, std::span<float> out) const {
  if (!own_) return files.read(values_, first, out);
  read_unscaled(files, first, out);
  const int64_t cols = shape_.rbegin()[0];
  const int64_t rows = shape_.rbegin()[1];
  const int64_t grid_cols = ceil_div(cols, own_.block_cols);
  const int64_t grid_rows = ceil_div(rows, own_.block_rows);
  std::vector<float> factors;  // of one row of blocks
  int64_t factors_row = -1;
  for (int64_t done = 0; done < std::ssize(out);) {
    const int64_t row = (first + done) / cols;  // counted through all the leading axes
    const int64_t col = (first + done) % cols;
    const int64_t grid_row = row / rows * grid_rows + row % rows / own_.block_rows;
    if (grid_row != factors_row) {
      factors = read_factors(files, scales_, Range{0, grid_cols}.shifted(grid_row * grid_cols));
      factors_row = grid_row;
    }
    const int64_t block = col / own_.block_cols;
    const int64_t count =
        std::min(piece(block, own_.block_cols, cols).end - col, std::ssize(out) - done);
    for (float& value : out.subspan(done, count)) value *= factors[block];
    done += count;
  }
}

}  // namespace zerodrift
