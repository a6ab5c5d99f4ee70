// Reading quantised weights. Their words of codes and their scales are both packed matrices, so
// neighbouring threads read neighbouring outputs.
#pragma once

#include "kernels/cuda/linear.h"
#include "kernels/cuda/packed.h"
#include "kernels/cuda/quad.h"

namespace zerodrift::gpu {

// A cell is this many neighbouring inputs of one output, which share a scale.
inline constexpr int kCellInputs = Coding::kLeastPackedGroup;

__device__ const Levels kDeviceLevels = kLevels;

class QuantizedWeight {
 public:
  // As it lies in memory.
  struct Cell {
    uint32_t words[2];
    float scale;
  };

  __device__ QuantizedWeight(const LinearJob& job, const LinearMode& mode)
      : words_(reinterpret_cast<const uint32_t*>(job.weight.values)),
        scales_(job.weight.scales),
        outputs_(static_cast<int>(mode.backward ? job.terms : job.shape.cols)),
        inputs_(static_cast<int>(mode.backward ? job.shape.cols : job.terms)),
        codebook_(mode.coding.codebook),
        rounds_(mode.format == WeightFormat::kBfloat16) {
    group_shift_ = __popc(mode.coding.group - 1);  // nvcc shows initialisers to the host's compiler
  }

  // Outside the matrix, the weights are +0.
  __device__ Cell read(int output, int input) const {
    if (output >= outputs_ || input >= inputs_) {
      return {{codebook_ == Codebook::kNf4 ? kNf4Zeros : 0, 0}, 0.0F};
    }
    const int64_t pitch = pitch_of(outputs_);
    const int64_t scale = (input >> group_shift_) * pitch + output;
    const bool bytes = codebook_ == Codebook::kE4m3;
    const uint32_t* word = words_ + (input >> (bytes ? 2 : 3)) * pitch + output;
    return {{word[0], bytes ? word[pitch] : 0},
            codebook_ == Codebook::kE2m1 ? widen(reinterpret_cast<const uint16_t*>(scales_)[scale])
                                         : reinterpret_cast<const float*>(scales_)[scale]};
  }

  // Before any rounding.
  __device__ float product(const Cell& cell, int i) const {
    const uint32_t code = codebook_ == Codebook::kE4m3 ? cell.words[i / 4] >> i % 4 * 8 & 255
                                                       : cell.words[0] >> 4 * i & 15;
    return __ldg(kDeviceLevels.of(codebook_) + code) * cell.scale;
  }
  __device__ float weight(const Cell& cell, int i) const {
    return rounds_ ? math::round_bfloat16(product(cell, i)) : product(cell, i);
  }

 private:
  static constexpr uint32_t kNf4Zeros = 0x77777777;
  static_assert(kNf4Levels[kNf4Zeros % 16] == 0);

  const uint32_t* words_;
  const std::byte* scales_;
  int outputs_;
  int inputs_;
  Codebook codebook_;
  int group_shift_ = 0;
  bool rounds_;
};

}  // namespace zerodrift::gpu
