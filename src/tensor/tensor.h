#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/check.h"
#include "base/integers.h"

namespace zerodrift {

// Device memory, returned to its device when the last holder lets go.
using Buffer = std::shared_ptr<std::byte>;

// How values are rounded when they are written. A Tensor stores FP32 either way.
enum class Precision : uint8_t { kFloat32, kBfloat16 };

// A dense row-major FP32 matrix on a device. Copies and slices share the memory, like pointers;
// only kernels look inside.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Buffer buffer, int64_t rows, int64_t cols)
      : buffer_(std::move(buffer)), rows_(rows), cols_(cols) {}

  explicit operator bool() const { return buffer_ != nullptr; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t size() const { return rows_ * cols_; }
  bool shared() const { return buffer_.use_count() > 1; }

  Tensor slice(Range rows) const {
    ZD_CHECK(0 <= rows.begin && rows.begin <= rows.end && rows.end <= rows_);
    Tensor part(buffer_, rows.size(), cols_);
    part.offset_ = offset_ + rows.begin * cols_;
    return part;
  }

  // The same elements in rows of `cols`.
  Tensor reshaped(int64_t cols) const {
    ZD_CHECK(cols > 0 && size() % cols == 0);
    Tensor same(buffer_, size() / cols, cols);
    same.offset_ = offset_;
    return same;
  }

  // A range of the elements, as one row.
  Tensor elements(Range range) const { return reshaped(1).slice(range).reshaped(range.size()); }

  // Device addresses. Both are null for an absent tensor.
  float* data() const { return reinterpret_cast<float*>(buffer_.get()) + offset_; }
  float* row(int64_t index) const { return data() + index * cols_; }

 private:
  Buffer buffer_;
  int64_t offset_ = 0;
  int64_t rows_ = 0;
  int64_t cols_ = 0;
};

// A weight matrix [outputs, inputs] in the layout that its device multiplies fastest.
struct Packed {
  Buffer buffer;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Precision precision = Precision::kFloat32;
};

}  // namespace zerodrift
