#include "model/encoded_tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/check.h"
#include "base/text.h"
#include "io/json.h"

namespace zerodrift {
namespace {

constexpr const char* kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr const char* kNestedScales = ".nested_absmax";
constexpr const char* kNestedLevels = ".nested_quant_map";

std::vector<uint8_t> read_bytes(const TensorFiles& files, const std::string& name, Range range) {
  const TensorFiles::Entry& entry = files.entries().at(name);
  ZD_CHECK(range.end <= entry.bytes);
  std::vector<uint8_t> bytes(range.size());
  entry.file->read(entry.offset + range.begin, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> read_floats(const TensorFiles& files, const std::string& name, Range range) {
  std::vector<float> values(range.size());
  files.read(name, range.begin, values);
  return values;
}

// A scale of one byte is a power of two (E8M0), whichever type the header calls it.
bool is_e8m0(const std::string& dtype) { return dtype == "U8" || dtype == "F8_E8M0"; }

float from_e8m0(uint8_t code) {
  if (code == 255) return NAN;
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{code} << 23);
}

// Eight bytes at a time, as this runs over every weight.
void swap_halves(std::vector<uint8_t>& bytes) {
  constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;
  const size_t size = bytes.size();
  bytes.resize(round_up(std::ssize(bytes), 8));
  for (auto* at = bytes.data(); at != bytes.data() + bytes.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, at, 8);
    word = (word & kLow) << 4 | (word >> 4 & kLow);
    std::memcpy(at, &word, 8);
  }
  bytes.resize(size);
}

bool has_mxfp4(const TensorFiles& files, const std::string& name, const Quantization& model) {
  return model.codebook == Codebook::kE2m1 && files.contains(name + "_blocks");
}

}  // namespace

bool EncodedTensor::is_in(const TensorFiles& files, const std::string& name,
                          const Quantization& model) {
  return files.contains(name) || has_mxfp4(files, name, model);
}

EncodedTensor::EncodedTensor(const TensorFiles& files, const std::string& name,
                             const Quantization& model)
    : own_(model), values_(has_mxfp4(files, name, model) ? name + "_blocks" : name) {
  const std::string folder = files.folder().string();
  if (!files.contains(values_)) fail("{}: the tensor {} is missing", folder, name);
  const TensorFiles::Entry& entry = files.entries().at(values_);
  shape_ = entry.shape;
  if (values_ != name) {
    if (entry.dtype != "U8" || shape_.size() < 3 || shape_.back() != own_.block_cols / 2) {
      fail("{}: the tensor {} is {} {}, but MXFP4 blocks are U8 [..., rows, groups, 16]", folder,
           values_, entry.dtype, format_shape(shape_));
    }
    shape_.pop_back();
    shape_.back() *= own_.block_cols;
    fits_bfloat16_ = true;  // two significant bits, times a power of two
    open_grid_scales(files, name + "_scales");
  } else if (model.codebook == Codebook::kE4m3 && entry.dtype == "F8_E4M3") {
    if (shape_.size() < 2) fail("{}: the tensor {} is FP8, but is no matrix", folder, name);
    open_grid_scales(files, name + "_scale_inv");
  } else if (model.codebook == Codebook::kNf4 &&
             (entry.dtype == "U8" || files.contains(name + kNf4State))) {
    open_nf4(files);
  } else {
    own_ = {};
    fits_bfloat16_ = entry.dtype == "BF16";
  }
}

const TensorFiles::Entry& EncodedTensor::companion(const TensorFiles& files,
                                                   const std::string& name, const Shape& shape) {
  const std::string folder = files.folder().string();
  if (!files.contains(name)) {
    fail("{}: the tensor {} is {}, but its scales, {}, are missing", folder, values_, own_.name(),
         name);
  }
  const TensorFiles::Entry& entry = files.entries().at(name);
  if (entry.shape != shape) {
    fail("{}: the tensor {} has shape {}, but {} in blocks of {} x {} implies {}", folder, name,
         format_shape(entry.shape), format_shape(shape_), own_.block_rows, own_.block_cols,
         format_shape(shape));
  }
  companions_.push_back(name);
  return entry;
}

void EncodedTensor::open_grid_scales(const TensorFiles& files, const std::string& name) {
  Shape grid = shape_;
  grid.rbegin()[0] = ceil_div(grid.rbegin()[0], own_.block_cols);
  grid.rbegin()[1] = ceil_div(grid.rbegin()[1], own_.block_rows);
  const std::string& dtype = companion(files, name, grid).dtype;
  if (own_.codebook == Codebook::kE2m1 && !is_e8m0(dtype)) {
    fail("{}: the tensor {} is {}, but MXFP4 scales are U8", files.folder().string(), name, dtype);
  }
}

void EncodedTensor::open_nf4(const TensorFiles& files) {
  const std::string folder = files.folder().string();
  const std::string state_name = values_ + kNf4State;
  if (!files.contains(state_name)) {
    fail("{}: the tensor {} is U8, but {}, which describes its NF4 codes, is missing", folder,
         values_, state_name);
  }
  const std::vector<uint8_t> text =
      read_bytes(files, state_name, {0, files.entries().at(state_name).bytes});
  const std::string source = fmt::format("{}: {}", folder, state_name);
  const Json json = parse_json(std::string(text.begin(), text.end()), source);
  const ConfigReader state(json, source);
  state.support_only("quant_type", {R"("nf4")"});
  shape_ = state.integers("shape");
  own_.block_cols = state.size("blocksize");
  const int64_t size = element_count(shape_);
  const int64_t bytes = files.entries().at(values_).bytes;
  // The codes may be stored as a wider type, and are then padded to a whole element of it.
  if (shape_.size() < 2 || size <= 0 || bytes < ceil_div(size, 2) || bytes >= size / 2 + 8) {
    state.refuse(
        fmt::format("the shape {} does not suit {} bytes of codes", format_shape(shape_), bytes));
  }
  const int64_t blocks = (size - 1) / own_.block_cols + 1;
  const std::string& dtype = companion(files, values_ + ".absmax", {blocks}).dtype;
  if (state.has("nested_blocksize") != (dtype == "U8")) {
    state.refuse(fmt::format(
        "its scales are {}, but U8 goes with nested_blocksize, and nothing else does", dtype));
  }
  if (dtype == "U8") {
    nested_ = {state.size("nested_blocksize"), static_cast<float>(state.number("nested_offset"))};
    companion(files, values_ + kNestedScales, {(blocks - 1) / nested_->block + 1});
    companion(files, values_ + kNestedLevels, {256});
  }
  companion(files, values_ + ".quant_map", {16});
  if (!std::ranges::equal(read_floats(files, companions_.back(), {0, 16}), kNf4Levels)) {
    fail("{}: the tensor {} does not hold NF4's levels", folder, companions_.back());
  }
  companions_.push_back(state_name);
}

int64_t EncodedTensor::scale_index(int64_t element) const {
  if (own_.codebook != Codebook::kE4m3) return element / own_.block_cols;
  const int64_t cols = shape_.rbegin()[0];
  const int64_t rows = shape_.rbegin()[1];
  const int64_t row = element / cols;  // counted through all the leading axes
  const int64_t grid_row =
      row / rows * ceil_div(rows, own_.block_rows) + row % rows / own_.block_rows;
  return grid_row * ceil_div(cols, own_.block_cols) + element % cols / own_.block_cols;
}

std::vector<float> EncodedTensor::read_scales(const TensorFiles& files, Range range) const {
  const std::string& name = companions_.front();
  if (!is_e8m0(files.entries().at(name).dtype)) return read_floats(files, name, range);
  const std::vector<uint8_t> codes = read_bytes(files, name, range);
  std::vector<float> scales(codes.size());
  if (!nested_) {
    std::ranges::transform(codes, scales.begin(), from_e8m0);
    return scales;
  }
  const Range blocks{range.begin / nested_->block, (range.end - 1) / nested_->block + 1};
  const std::vector<float> outer = read_floats(files, values_ + kNestedScales, blocks);
  const std::vector<float> levels = read_floats(files, values_ + kNestedLevels, {0, 256});
  for (int64_t i = 0; i < range.size(); ++i) {
    scales[i] = levels[codes[i]] * outer[(range.begin + i) / nested_->block - blocks.begin] +
                nested_->offset;
  }
  return scales;
}

QuantizedValues EncodedTensor::read_quantized(const TensorFiles& files, Range elements) const {
  QuantizedValues values{coding()};
  const int64_t per_byte = 8 / values.coding.bits();
  values.codes =
      read_bytes(files, values_, {elements.begin / per_byte, ceil_div(elements.end, per_byte)});
  if (own_.codebook == Codebook::kNf4) swap_halves(values.codes);

  // In a grid, a row's scales begin again from the left.
  const int64_t cols = shape_.back();
  const Range stored{scale_index(elements.begin / cols * cols),
                     scale_index(round_up(elements.end, cols) - 1) + 1};
  const std::vector<float> scales = read_scales(files, stored);
  for (int64_t i = elements.begin; i < elements.end; i += values.coding.group) {
    values.scales.push_back(scales[scale_index(i) - stored.begin]);
  }
  return values;
}

void EncodedTensor::read(const TensorFiles& files, int64_t first, std::span<float> out) const {
  if (!own_) return files.read(values_, first, out);
  if (out.empty()) return;
  const int64_t step = std::max(coding().group, 2);
  const Range around = Range{first / step * step, round_up(first + std::ssize(out), step)}.within(
      {0, element_count(shape_)});
  read_quantized(files, around).dequantize(first - around.begin, out);
}

}  // namespace zerodrift
