// How a matmul's outputs are dealt to blocks, for either kind of arithmetic.
#pragma once

#include <span>

#include "kernels/cuda/launch.h"

namespace zerodrift::gpu {

// Which index of an operand is contiguous in memory. A line is one of a tile's rows or columns.
enum class Along : uint8_t { kLines, kTerms };

// A matrix [rows, cols] cut into tiles.
struct TileGrid {
  int64_t rows;
  int64_t cols;

  constexpr int64_t count(int64_t height, int64_t width) const {
    return ceil_div(rows, height) * ceil_div(cols, width);
  }
};

inline int64_t count_tiles(std::span<const TileGrid> grids, int height, int width) {
  int64_t count = 0;
  for (const TileGrid& grid : grids) count += grid.count(height, width);
  return count;
}

// Tiles of 128 x 128 multiply faster than those of 64 x 64, but are worth it only if they fill the
// GPU and are mostly inside.
inline bool suits_large_tiles(std::span<const TileGrid> grids, int multiprocessors) {
  const int64_t large = count_tiles(grids, 128, 128);
  return large >= multiprocessors && 3 * large <= count_tiles(grids, 64, 64);
}

// One tile of a grid. Blocks go down a band of rows before they move right, so those that run
// together share their operands in the L2 cache.
template <int kHeight, int kWidth>
struct TilePlace {
  __device__ TilePlace(TileGrid grid, int64_t index) : pitch(grid.cols) {
    constexpr int kBand = 8;
    const auto down = static_cast<int>(ceil_div(grid.rows, kHeight));
    const auto in_band = static_cast<int>(ceil_div(grid.cols, kWidth)) * kBand;
    const int top = static_cast<int>(index) / in_band * kBand;
    const int rest = static_cast<int>(index) % in_band;
    const int height = least(down - top, kBand);
    row = int64_t{top + rest % height} * kHeight;
    column = int64_t{rest / height} * kWidth;
    rows = static_cast<int>(least(grid.rows - row, kHeight));
    columns = static_cast<int>(least(grid.cols - column, kWidth));
  }

  // Of the tile's element (r, c), in any matrix of the grid's shape.
  __device__ int64_t offset(int r, int c) const { return (row + r) * pitch + column + c; }

  int64_t pitch;
  int64_t row;
  int64_t column;
  int rows;
  int columns;
};

}  // namespace zerodrift::gpu
