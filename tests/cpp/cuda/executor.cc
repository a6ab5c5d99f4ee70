#include "cuda/executor.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/fiber.h"
#include "cuda/instructions.h"

namespace zerodrift::test::executor {
namespace {

constexpr size_t kMostSharedBytes = size_t{99} << 10;  // on sm_89, which has least

enum class State : uint8_t { kReady, kExchanging, kInInstruction, kAtBarrier, kDone };

[[noreturn]] void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  State state = State::kDone;
  Site site;
  unsigned mask = 0;
  int distance = 0;
  uint64_t given = 0;
  uint64_t received = 0;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
};

std::mutex launching;
std::vector<Thread> threads;
const std::function<void()>* body = nullptr;

Thread& self() { return threads[running.thread.x]; }

void wait(State state) {
  self().state = state;
  self().fiber.pause();
}

void thread_main() {
  for (;;) {
    (*body)();
    end_copies();
    wait(State::kDone);
  }
}

std::vector<int> in_order(int64_t count) {
  static std::minstd_rand generator;
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (settings.order == Order::kDescending) std::reverse(all.begin(), all.end());
  if (settings.order == Order::kShuffled) std::shuffle(all.begin(), all.end(), generator);
  return all;
}

// Completes each exchange whose lanes have all come, and says whether there was one.
bool complete_exchanges(int first) {
  bool completed = false;
  bool waiting = false;
  for (int lane = 0; lane < kWarp; ++lane) {
    if (threads[first + lane].state != State::kExchanging) continue;
    waiting = true;
    const unsigned mask = threads[first + lane].mask;
    const auto named = [mask](int other) { return (mask >> other & 1U) != 0; };
    require(named(lane), "a shuffle's mask leaves out its own lane");
    bool whole = true;
    for (int other = 0; other < kWarp; ++other) {
      const Thread& thread = threads[first + other];
      whole &= !named(other) || (thread.state == State::kExchanging && thread.mask == mask);
    }
    for (int other = 0; whole && other < kWarp; ++other) {
      if (!named(other)) continue;
      Thread& thread = threads[first + other];
      require(named(other ^ thread.distance), "a shuffle reads a lane outside its mask");
      thread.received = threads[first + (other ^ thread.distance)].given;
      thread.state = State::kReady;
    }
    completed |= whole;
  }
  require(completed || !waiting, "a shuffle waits for a lane that never comes");
  return completed;
}

// Runs the instruction that the warp has come to, and says whether there was one.
bool complete_instruction(int first) {
  const std::span warp(&threads[first], kWarp);
  const auto has_come = [](const Thread& thread) { return thread.state == State::kInInstruction; };
  if (!std::ranges::all_of(warp, has_come)) {
    if (complete_exchanges(first)) return true;
    require(std::ranges::none_of(warp, has_come),
            "an instruction waits for a lane that never comes");
    return false;
  }
  std::array<void*, kWarp> operands;
  for (int lane = 0; lane < kWarp; ++lane) {
    require(warp[lane].instruction == warp[0].instruction,
            "a warp's lanes run different instructions");
    operands[lane] = warp[lane].operands;
    warp[lane].state = State::kReady;
  }
  warp[0].instruction(operands);
  return true;
}

void run_warp(int first, const std::vector<int>& lanes) {
  do {
    for (const int lane : lanes) {
      if (threads[first + lane].state != State::kReady) continue;
      running.thread.x = first + lane;
      self().fiber.resume();
    }
  } while (complete_instruction(first));
}

void run_block(int count) {
  const std::vector<int> lanes = in_order(kWarp);
  for (;;) {
    for (int i = 0; i < count; ++i) threads[i].state = State::kReady;
    for (const int warp : in_order(count / kWarp)) run_warp(warp * kWarp, lanes);
    const Thread& first = threads.front();
    for (int i = 1; i < count; ++i) {
      require(threads[i].state == first.state &&
                  (first.state == State::kDone || threads[i].site.line == first.site.line),
              "the threads of a block do not all reach one barrier");
    }
    if (first.state == State::kDone) return;
    barriers_reached.insert(first.site);
  }
}

}  // namespace

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "executor: %s\n", complaint);
  std::abort();
}

void run(const gpu::Grid& grid, const std::function<void()>& kernel) {
  require(grid.threads > 0 && grid.threads % kWarp == 0 && grid.threads <= kMostThreads,
          "a block must be 1 to 32 whole warps");
  require(grid.shared_bytes <= kMostSharedBytes, "a block takes too much shared memory");
  const std::lock_guard lock(launching);
  threads.reserve(kMostThreads);
  while (std::ssize(threads) < grid.threads) threads.emplace_back();
  // Exactly as large as was asked, so that ASan sees its end.
  std::vector<unsigned char> shared(grid.shared_bytes);
  body = &kernel;
  running.shared = shared.data();
  running.shared_bytes = std::ssize(shared);
  for (const int block : in_order(grid.blocks)) {
    std::fill(shared.begin(), shared.end(), 0xFF);
    running.block.x = block;
    run_block(grid.threads);
  }
}

void barrier(const Site& site) {
  if (settings.removed == site) return;
  self().site = site;
  wait(State::kAtBarrier);
}

uint64_t exchange(unsigned mask, uint64_t value, int distance) {
  Thread& thread = self();
  thread.mask = mask;
  thread.given = value;
  thread.distance = distance;
  wait(State::kExchanging);
  return thread.received;
}

void run_in_warp(WarpInstruction instruction, void* operands) {
  self().instruction = instruction;
  self().operands = operands;
  wait(State::kInInstruction);
}

}  // namespace zerodrift::test::executor
