// A tensor in a file, and where the parameters that it holds lie in it.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "autograd/parameters.h"
#include "io/safetensors.h"

namespace zerodrift {

// A parameter as a strided view of a stored tensor: its element (row, col) is the tensor's element
// offset + row * row_stride + col * col_stride.
struct ParameterView {
  ParameterId id = kNoParameter;
  int64_t rows = 1;
  int64_t cols = 1;
  int64_t offset = 0;
  int64_t row_stride = cols;
  int64_t col_stride = 1;

  int64_t size() const { return rows * cols; }
  int64_t at(int64_t row, int64_t col) const {
    return offset + row * row_stride + col * col_stride;
  }
  bool contiguous() const { return col_stride == 1 && row_stride == cols; }

  // Reads the parameter's elements from `first` on, given a function that reads the tensor's.
  void read(const std::function<void(int64_t, std::span<float>)>& read_tensor, int64_t first,
            std::span<float> out) const;
};

// Fills its last argument with a parameter's elements, from the given one on.
using ParameterSource = std::function<void(ParameterId, int64_t, std::span<float>)>;

struct StoredTensor {
  std::string name;
  Shape shape;
  // Together they cover each element once.
  std::vector<ParameterView> parts;

  // The tensor's elements from its parts', and back.
  std::vector<float> join(const std::function<void(ParameterId, std::span<float>)>& part) const;
  void split(std::span<const float> values,
             const std::function<void(ParameterId, std::span<const float>)>& part) const;

  // Passes the tensor's elements to `emit`, in order. Contiguous parts are streamed. Of the others,
  // only those whose elements mingle are held at once: one expert's, in a stack of experts.
  void stream(const ParameterSource& source,
              const std::function<void(std::span<const float>)>& emit) const;
};

// Throws InputError unless the tensor `name` of `files` has the shape that `authority` implies.
void check_shape(const TensorFiles& files, const std::string& name, const Shape& found,
                 const Shape& expected, const char* authority);

// Throws InputError if one of these values, read from the tensor `name`, is not finite.
void check_finite(const TensorFiles& files, const std::string& name, std::span<const float> values);

}  // namespace zerodrift
