#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/check.h"
#include "base/integers.h"
#include "tensor/coding.h"

namespace zerodrift {

// Device memory, returned to its device when the last holder lets go.
using Buffer = std::shared_ptr<std::byte>;

// How a kernel rounds the values that it writes.
enum class Precision : uint8_t { kFloat32, kBfloat16 };

// How a tensor's elements are stored. In memory, a BF16 element is a uint16_t. kInt32 is for
// indices.
enum class DType : uint8_t { kFloat32, kBfloat16, kInt32 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kBfloat16 ? 2 : 4; }

// The smallest type that holds every value rounded to `precision`.
constexpr DType dtype_for(Precision precision) {
  return precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBfloat16;
}

// Calls body(T{}), with T the C++ type of a floating-point element.
template <class Body>
void with_element(DType dtype, const Body& body) {
  dtype == DType::kFloat32 ? body(float{}) : body(uint16_t{});
}

// A dense row-major matrix on a device. Copies and slices share the memory, like pointers; only
// kernels look inside. Kernels take FP32 tensors unless device.h says otherwise.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Buffer buffer, int64_t rows, int64_t cols, DType dtype = DType::kFloat32)
      : buffer_(std::move(buffer)), rows_(rows), cols_(cols), dtype_(dtype) {}

  explicit operator bool() const { return buffer_ != nullptr; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t size() const { return rows_ * cols_; }
  DType dtype() const { return dtype_; }
  int64_t bytes() const { return size() * size_of(dtype_); }
  bool shared() const { return buffer_.use_count() > 1; }

  Tensor slice(Range rows) const {
    ZD_CHECK(0 <= rows.begin && rows.begin <= rows.end && rows.end <= rows_);
    Tensor part(buffer_, rows.size(), cols_, dtype_);
    part.offset_ = offset_ + rows.begin * cols_;
    return part;
  }

  // The same elements in rows of `cols`.
  Tensor reshaped(int64_t cols) const {
    ZD_CHECK(cols > 0 && size() % cols == 0);
    Tensor same(buffer_, size() / cols, cols, dtype_);
    same.offset_ = offset_;
    return same;
  }

  // A range of the elements, as one row.
  Tensor elements(Range range) const { return reshaped(1).slice(range).reshaped(range.size()); }

  // Device addresses. All are null for an absent tensor.
  std::byte* address() const { return buffer_.get() + offset_ * size_of(dtype_); }
  template <class T = float>
  T* data() const {
    assert(int64_t{sizeof(T)} == size_of(dtype_));
    return reinterpret_cast<T*>(buffer_.get()) + offset_;
  }
  template <class T = float>
  T* row(int64_t index) const {
    return data<T>() + index * cols_;
  }

 private:
  Buffer buffer_;
  int64_t offset_ = 0;  // in elements
  int64_t rows_ = 0;
  int64_t cols_ = 0;
  DType dtype_ = DType::kFloat32;
};

// The type of a packed weight's values. Matmuls widen it exactly, so it is independent of the
// precision of activations.
enum class WeightFormat : uint8_t { kFloat32, kBfloat16 };

// A weight matrix [outputs, inputs] in the layout that its device multiplies fastest.
struct Packed {
  Buffer buffer;
  int64_t outputs = 0;
  int64_t inputs = 0;
  WeightFormat format = WeightFormat::kFloat32;
  // With a coding, `buffer` holds codes, and a weight is their level times a scale, rounded to
  // `format`. Both parts lie like plain matrices, so a device needs no new layout for them.
  Coding coding;
  Buffer scales;

  // Each element is a word of codes, which passes for an FP32 value since packing only moves it.
  Packed code_matrix() const { return {buffer, outputs, inputs / coding.per_word()}; }
  Packed scale_matrix() const { return {scales, outputs, inputs / coding.group, scale_format()}; }
  WeightFormat scale_format() const {
    return coding.codebook == Codebook::kE2m1 ? WeightFormat::kBfloat16 : WeightFormat::kFloat32;
  }
};

}  // namespace zerodrift
