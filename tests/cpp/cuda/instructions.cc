#include "cuda/instructions.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/scalar_math.h"
#include "cuda/executor.h"
#include "cuda/fragments.h"
#include "kernels/mma.h"

namespace zerodrift::test::executor {
namespace {

constexpr int kChunk = 16;

float half_of(uint32_t pair, int i) {
  return math::from_bfloat16(static_cast<uint16_t>(pair >> (16 * (i % 2))));
}

struct MmaOperands {
  float* c;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

// Zeros times finite values leave c as it is, but for the sign of a zero. Most of a tile is that.
struct Line {
  MmaTerms terms;
  bool zero = true;
  bool finite = true;

  void set(int k, float value) {
    terms[k] = value;
    zero = zero && value == 0;
    finite = finite && std::isfinite(value);
  }
};

void run_mma(std::span<void* const> lanes) {
  std::array<Line, 16> rows;
  std::array<Line, 8> columns;
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = *static_cast<const MmaOperands*>(lanes[lane]);
    for (int i = 0; i < 8; ++i)
      rows[mma_a(lane, i).row].set(mma_a(lane, i).column, half_of(own.a[i / 2], i));
    for (int i = 0; i < 4; ++i)
      columns[mma_b(lane, i).column].set(mma_b(lane, i).row, half_of(own.b[i / 2], i));
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    float* c = static_cast<const MmaOperands*>(lanes[lane])->c;
    for (int i = 0; i < 4; ++i) {
      const Line& a = rows[mma_c(lane, i).row];
      const Line& b = columns[mma_c(lane, i).column];
      c[i] = (a.zero && b.finite) || (b.zero && a.finite) ? c[i] + 0.0F
             : settings.tensor_cores == Arithmetic::kPortable
                 ? std::inner_product(a.terms.begin(), a.terms.end(), b.terms.begin(), c[i])
                 : mma(settings.tensor_cores, a.terms, b.terms, c[i]);
    }
  }
}

struct LoadOperands {
  uint32_t* to;
  const uint16_t* row;
};

bool is_shared_chunk(const void* at) {
  const ptrdiff_t offset =
      static_cast<const std::byte*>(at) - static_cast<const std::byte*>(running.shared);
  return offset >= 0 && offset % kChunk == 0 && offset + kChunk <= running.shared_bytes;
}

template <bool kTransposed>
void run_load(std::span<void* const> lanes) {
  const auto operands = [&](int lane) { return *static_cast<const LoadOperands*>(lanes[lane]); };
  uint32_t banks = 0;  // a byte for each matrix, and a bit for each four banks
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto [to, row] = operands(lane);
    require(is_shared_chunk(row), "ldmatrix reads a row that is no chunk of shared memory");
    banks |= 1U << (lane / 8 * 8 + static_cast<int>(reinterpret_cast<uintptr_t>(row) / kChunk % 8));
  }
  require(banks == ~0U, "ldmatrix has a bank conflict");
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto value = [&](int i) {
      const auto [from, column] = loaded(kTransposed, lane, i);
      return uint32_t{operands(from).row[column]};
    };
    for (int j = 0; j < 4; ++j) operands(lane).to[j] = value(2 * j) | value(2 * j + 1) << 16;
  }
}

struct PendingCopy {
  void* to;
  const void* from;
  int bytes;
  int64_t group;
};

struct CopyQueue {
  std::vector<PendingCopy> copies;
  int64_t committed = 0;
};

CopyQueue& own_copies() {
  static std::array<CopyQueue, kMostThreads> queues;
  return queues[running.thread.x];
}

}  // namespace

void mma_sync(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MmaOperands operands{c, a, {b0, b1}};
  run_in_warp(run_mma, &operands);
}

void load_matrices(bool transposed, uint32_t (&to)[4], const void* row) {
  LoadOperands operands{to, static_cast<const uint16_t*>(row)};
  run_in_warp(transposed ? run_load<true> : run_load<false>, &operands);
}

void copy_async(void* to, const void* from, int bytes) {
  require(is_shared_chunk(to) && reinterpret_cast<uintptr_t>(from) % kChunk == 0 && bytes >= 0 &&
              bytes <= kChunk,
          "cp.async is misaligned, or leaves shared memory");
  std::memset(to, 0xFF, kChunk);
  own_copies().copies.push_back({to, from, bytes, own_copies().committed});
}

void commit_copies() { ++own_copies().committed; }

void wait_copies(int pending) {
  CopyQueue& queue = own_copies();
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed - pending; ++copy) {
    std::memset(copy->to, 0, kChunk);
    if (copy->bytes > 0) std::memcpy(copy->to, copy->from, copy->bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

void end_copies() {
  require(own_copies().copies.empty(), "a thread ends with a cp.async under way");
}

}  // namespace zerodrift::test::executor
