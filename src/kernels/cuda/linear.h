// What the kernels that multiply by packed weights have in common.
#pragma once

#include "kernels/cuda/tile_grid.h"

namespace zerodrift::gpu {

struct WeightAddresses {
  const std::byte* values;  // or codes
  const std::byte* scales;
};

// out = in W^T + bias, or backwards out = in W. A block whose job has no rows does nothing.
struct LinearJob {
  const std::byte* in;  // [shape.rows, terms]: FP32, or for tensor cores a staged copy
  WeightAddresses weight;
  const float* bias;
  float* out;
  TileGrid shape;
  int64_t terms;
};

struct LinearMode {
  bool backward = false;
  bool onto = false;
  Precision precision = Precision::kFloat32;
  // Of all the launch's weights.
  WeightFormat format = WeightFormat::kFloat32;
  Coding coding;
};

struct LinearKernel {
  void (*entry)(JobTable<LinearJob>, LinearMode);
  int threads;
  size_t shared_bytes;
  int tile_rows;
  int (*tile_columns)(int64_t terms);
};

// The kernel that suits outputs of these shapes. The choice changes no bit.
LinearKernel fma_linear_kernel(std::span<const TileGrid> shapes, const LinearMode& mode,
                               int multiprocessors);
LinearKernel mma_linear_kernel(std::span<const TileGrid> shapes, const LinearMode& mode,
                               int multiprocessors);

inline int64_t mean_rows(std::span<const TileGrid> shapes) {
  int64_t rows = 0;
  for (const TileGrid& shape : shapes) rows += shape.rows;
  return ceil_div(rows, std::ssize(shapes));
}

}  // namespace zerodrift::gpu
