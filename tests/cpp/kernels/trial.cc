#include "kernels/trial.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/scalar.h"

namespace zerodrift::test {
namespace {

// A NaN that no arithmetic makes.
constexpr uint32_t kGuardBits = 0x7FA5A5A5;

}  // namespace

std::vector<float> Trial::values(int64_t count, double deviation) {
  constexpr std::array kAwkward = {0.0F, -0.0F, 0x1p-140F, -0x1p-127F, 0x1.01p0F, -0x1.03p0F};
  std::vector<float> all = dice.normal(count, deviation);
  for (int64_t i = dice.between(0, 40); i < count; i += dice.between(1, 80)) {
    all[i] = kAwkward[i % kAwkward.size()];
  }
  if (rounded) {
    for (float& value : all)
      value = scalar::rounded(std::isnormal(value) ? value : 0 * value, Precision::kBfloat16);
  }
  return all;
}

Tensor Trial::tensor(const std::vector<float>& contents, int64_t cols) {
  std::vector<float> guarded(2 * cols, std::bit_cast<float>(kGuardBits));
  guarded.insert(guarded.begin() + cols, contents.begin(), contents.end());
  const Tensor whole = device.from_host(guarded, cols);
  const int64_t last = whole.rows() - 1;
  guards_.push_back(whole.slice({0, 1}));
  guards_.push_back(whole.slice({last, last + 1}));
  return whole.slice({1, last});
}

Packed Trial::quantized(int64_t outputs, int64_t inputs, Coding coding, WeightFormat format) {
  Packed matrix = device.empty_packed(outputs, inputs, format, coding);
  for (int64_t i = 0; i * Packing::kRowStep < outputs; ++i) {
    const Range rows = piece(i, Packing::kRowStep, outputs);
    QuantizedValues part{coding, {}, values(rows.size() * inputs / coding.group)};
    for (const int32_t byte : dice.indices(rows.size() * inputs * coding.bits() / 8, 256)) {
      const bool nan = coding.codebook == Codebook::kE4m3 && byte % 128 == 127;
      part.codes.push_back(nan ? byte - 1 : byte);
    }
    if (coding.codebook == Codebook::kE2m1) {
      const float least = rounded ? 0x1p-47F : 0x1p-127F;
      for (float& scale : part.scales) scale = dice.pick({least, 0x1p-7F, 0.5F, 4.0F});
    } else if (rounded) {
      for (float& scale : part.scales) scale *= dice.pick({1.0F, 1.2345678F});
    }
    device.pack_rows(part, matrix, rows);
  }
  return matrix;
}

void Trial::keep(const std::string& name, const Tensor& tensor) {
  if (!tensor) return;
  const std::vector<float> host = device.to_host(tensor);
  keep(fmt::format("{} [{}, {}]", name, tensor.rows(), tensor.cols()),
       std::vector<double>(host.begin(), host.end()));
}

void Trial::keep(const std::string& name, std::vector<double> numbers) {
  results_.push_back({name, std::move(numbers)});
}

std::vector<Result> Trial::finish() {
  for (size_t i = 0; i < guards_.size(); ++i) {
    for (const float value : device.to_host(guards_[i])) {
      if (std::bit_cast<uint32_t>(value) == kGuardBits) continue;
      fail<std::logic_error>("{} wrote {} tensor {} of variant {}", device.name(),
                             i % 2 == 0 ? "before" : "after", i / 2, variant);
    }
  }
  return std::move(results_);
}

}  // namespace zerodrift::test
