// Cuts the outputs of a batch of matrix products into blocks, and deals them to tasks. Sums are
// never cut, so nothing here can change a result.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/integers.h"

namespace zerodrift {

// 256 x 256 floats of the right-hand operand stay in the L2 cache of every CPU we run on.
inline constexpr int64_t kBlockColumns = 256;

// Up to this many rows, a product reads its weights as they are stored. Without dot products, more
// widen them once, for all.
inline constexpr int64_t kThinRows = 48;

struct ProductSize {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  const float* left = nullptr;  // the left operand, if it is [rows, depth]
};

struct OutputBlock {
  size_t product = 0;
  Range rows;
  Range cols;
};

struct BlockRule {
  int64_t max_rows = 0;
  int64_t row_step = 0;  // blocks begin at multiples of the steps
  int64_t col_step = 0;
  int threads = 1;
};

class BlockPlan {
 public:
  BlockPlan(std::span<const ProductSize> products, const BlockRule& rule);

  int64_t tasks() const { return std::ssize(starts_) - 1; }
  // A task's blocks are neighbours, so it reads one stream of weights.
  std::span<const OutputBlock> task(int64_t index) const {
    return std::span(blocks_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }
  // The block after this one, which the same thread most likely takes. Null after the last.
  const OutputBlock* after(const OutputBlock& block) const {
    return &block != &blocks_.back() ? &block + 1 : nullptr;
  }

 private:
  void add(size_t product, Range rows, Range steps, int64_t col_step, int64_t cols);

  std::vector<OutputBlock> blocks_;
  std::vector<size_t> starts_ = {0};
};

}  // namespace zerodrift
