// Runs CUDA kernels on the host. Blocks run one at a time. A thread runs until it must wait for
// others, and a warp goes as far as it can before the next one starts, so a missing barrier meets
// the worst that a GPU could do. Fresh memory, global and shared, holds NaNs.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string_view>

#include "kernels/cuda/runtime.h"

namespace zerodrift::test::executor {

// Of blocks in a grid, warps in a block and threads in a warp.
enum class Order : uint8_t { kAscending, kDescending, kShuffled };

// A __syncthreads() in the source.
struct Site {
  std::string_view file;
  int line = 0;

  auto operator<=>(const Site&) const = default;
};

struct Settings {
  Order order = Order::kShuffled;
  std::optional<Site> removed;  // a barrier that does nothing
  int64_t memory_bytes = int64_t{4} << 30;
};

inline Settings settings;
inline std::set<Site> barriers_reached;

// --- For dialect.h ---

struct Running {
  struct Index {
    unsigned x = 0;
  };

  Index thread;
  Index block;
  void* shared = nullptr;
};

inline Running running;

// Aborts if the grid passes the limits of a GPU that we build for, or its threads cannot go on.
void run(const gpu::Grid& grid, const std::function<void()>& kernel);

void barrier(const Site& site);

// Waits for the lanes in `mask`, and returns the value of lane (own ^ distance).
uint64_t exchange(unsigned mask, uint64_t value, int distance);

}  // namespace zerodrift::test::executor
