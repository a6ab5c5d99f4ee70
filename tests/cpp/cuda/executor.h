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
#include <vector>

#include "kernels/contract.h"
#include "kernels/cuda/runtime.h"

namespace zerodrift::test::executor {

inline constexpr int kWarp = 32;
inline constexpr int kMostThreads = 1024;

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
  // Those of the GPU that it plays. kPortable stands for an unknown one.
  Arithmetic tensor_cores = Arithmetic::kHopper;
  bool computes = true;     // without it, no kernel runs and memory holds zeros
  int multiprocessors = 4;  // so few that small matrices reach the large tiles
};

// The calls of the runtime so far.
struct Counts {
  int64_t launches = 0;  // outside graphs
  int64_t graph_launches = 0;
  int64_t graph_nodes = 0;  // added
  int64_t node_updates = 0;
  int64_t host_waits = 0;
  int64_t allocations = 0;
  int64_t pageable_copies = 0;
  int64_t pinned_copies = 0;
  int64_t device_copies = 0;  // and fills
};

inline Settings settings;
inline Counts counts;
inline std::set<Site> barriers_reached;

// --- For dialect.h ---

struct Running {
  struct Index {
    unsigned x = 0;
  };

  Index thread;
  Index block;
  void* shared = nullptr;
  int64_t shared_bytes = 0;
};

inline Running running;

// How to call a kernel, and the sizes of its parameters.
struct Signature {
  void (*call)(const void* kernel, std::span<void* const> arguments);
  std::vector<size_t> sizes;
};

void declare(const void* kernel, const Signature& signature);

// Aborts unless it holds, since an exception cannot leave a fiber.
void require(bool condition, const char* complaint);

// Aborts if the grid passes the limits of a GPU that we build for, or its threads cannot go on.
void run(const gpu::Grid& grid, const std::function<void()>& kernel);

void barrier(const Site& site);

// Waits for the lanes in `mask`, and returns the value of lane (own ^ distance).
uint64_t exchange(unsigned mask, uint64_t value, int distance);

// Waits for the whole warp, and then runs the instruction once on all its lanes' operands.
using WarpInstruction = void (*)(std::span<void* const> operands);
void run_in_warp(WarpInstruction instruction, void* operands);

}  // namespace zerodrift::test::executor
