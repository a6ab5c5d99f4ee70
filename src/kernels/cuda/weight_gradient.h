#pragma once

#include "kernels/cuda/tile_grid.h"

namespace zerodrift::gpu {

// A WeightGradient, with its chains in the launch's one list.
struct OuterJob {
  const float* dy;
  const float* x;
  float* total;
  float* partial;
  float* chain;
  TileGrid shape;
  Range chains;
};

// `jobs` are those of `sums`, which all have a dy. `list` is on the GPU.
void run_mma_weight_gradients(Device& device, std::span<const WeightGradient* const> sums,
                              std::span<const OuterJob> jobs, const Chain* list, bool large_tiles);

}  // namespace zerodrift::gpu
