#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "support/dice.h"

namespace zerodrift::test {

inline constexpr float kPoison = std::numeric_limits<float>::quiet_NaN();

// Something that a kernel produced. Floats are widened, which keeps them apart, zeros' signs too.
struct Result {
  std::string name;
  std::vector<double> values;
};

// One run of an op case: its seeded inputs, and its results. It reaches the device's memory by
// upload and download only. Every tensor lies between two rows of poison, which spoil a result if
// they are read into it and are checked for stray writes.
class Trial {
 public:
  Trial(Device& chosen, int64_t seed) : device(chosen), dice(seed), variant(seed) {}

  // The variants of a case take these in turn.
  template <class T>
  T cycle(std::initializer_list<T> choices) const {
    return choices.begin()[variant % std::ssize(choices)];
  }
  Precision precision() { return dice.flip() ? Precision::kFloat32 : Precision::kBfloat16; }
  // Tensor cores and dot products take only BF16 weights, so their trials have few others.
  WeightFormat weight_format() {
    const bool wide = device.uses_tensor_cores() || rounded ? dice.between(0, 7) == 0 : dice.flip();
    return wide ? WeightFormat::kFloat32 : WeightFormat::kBfloat16;
  }
  DType cache_dtype() {
    return device.uses_tensor_cores() || rounded ? DType::kBfloat16 : dtype_for(precision());
  }

  // Normal values, among them zeros of both signs, denormals and ties of BF16 rounding. With
  // `rounded` they are BF16 values and none is denormal, as a BF16 model's are.
  std::vector<float> values(int64_t count, double deviation = 1);
  Tensor tensor(const std::vector<float>& contents, int64_t cols);
  Tensor input(int64_t rows, int64_t cols, double deviation = 1) {
    return tensor(values(rows * cols, deviation), cols);
  }
  Tensor poisoned(int64_t rows, int64_t cols) {
    return tensor(std::vector(rows * cols, kPoison), cols);
  }
  Tensor poisoned_like(const Tensor& other) { return poisoned(other.rows(), other.cols()); }

  // Random codes and scales, packed a piece at a time. `inputs` is a multiple of the group.
  Packed quantized(int64_t outputs, int64_t inputs, Coding coding, WeightFormat format);

  // Records a tensor as it is now, if it is present.
  void keep(const std::string& name, const Tensor& tensor);
  void keep(const std::string& name, std::vector<double> numbers);

  // Throws if a kernel wrote outside a tensor.
  std::vector<Result> finish();

  Device& device;
  Dice dice;
  int64_t variant;
  bool rounded = false;

 private:
  std::vector<Tensor> guards_;
  std::vector<Result> results_;
};

}  // namespace zerodrift::test
