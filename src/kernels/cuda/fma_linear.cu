// Products with packed weights in the portable arithmetic.
#include "kernels/cuda/quantized.h"
#include "kernels/cuda/tile.h"

namespace zerodrift::gpu {
namespace {

__device__ const float* input_row(const LinearJob& job, int64_t row) {
  return reinterpret_cast<const float*>(job.in) + row * job.terms;
}

__device__ Quad finished(const LinearJob& job, Quad sum, int64_t column, Precision precision) {
  if (job.bias != nullptr) sum = sum + load(job.bias + column, job.shape.cols - column);
  return rounded(sum, precision);
}

// An Operand of quantised weights. A stage has one cell for each thread.
template <class T, bool kBackward>
class QuantizedOperand {
 public:
  static_assert(T::kDepth * T::kSide == kCellInputs * kBlockThreads);

  __device__ QuantizedOperand(const QuantizedWeight& weight, int64_t first_term, int64_t first_line)
      : weight_(weight),
        term_(static_cast<int>(first_term) + term()),
        line_(static_cast<int>(first_line) + line()) {}

  __device__ bool is_regular(int /*first*/, int /*terms*/) const { return true; }
  __device__ void fetch(int first) {
    held_ = kBackward ? weight_.read(term_ + first, line_) : weight_.read(line_, term_ + first);
  }
  __device__ void deliver(typename T::Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kCellInputs; ++i) {
      const int j = line() + (kBackward ? i : 0);
      panel[term() + (kBackward ? 0 : i)][j / 4][j % 4] = weight_.weight(held_, i);
    }
  }
  __device__ void copy(int first, int /*terms*/, float /*padding*/, typename T::Panel& panel) {
    fetch(first);
    deliver(panel);
  }

 private:
  // Where this thread's cell begins in a stage.
  __device__ static int term() {
    return kBackward ? thread_id() % T::kDepth : thread_id() / T::kSide * kCellInputs;
  }
  __device__ static int line() {
    return kBackward ? thread_id() / T::kDepth * kCellInputs : thread_id() % T::kSide;
  }

  QuantizedWeight weight_;
  int term_;
  int line_;
  QuantizedWeight::Cell held_{};
};

// The weights of one chain, for the tile's columns.
template <class T, class Element, bool kBackward>
__device__ auto weight_operand(const LinearJob& job, const LinearMode& mode, const Tile<T>& tile,
                               int64_t first) {
  if constexpr (std::is_same_v<Element, QuantizedWeight>) {
    return QuantizedOperand<T, kBackward>({job, mode}, first, tile.column);
  } else {
    const auto* weight = reinterpret_cast<const Element*>(job.weight.values);
    const int64_t pitch = pitch_of(kBackward ? job.terms : job.shape.cols);
    return Operand<T, Element, kBackward ? Along::kTerms : Along::kLines>(
        weight + (kBackward ? tile.column * pitch + first : first * pitch + tile.column), pitch,
        tile.columns);
  }
}

template <class T, class Element, bool kBackward>
__global__ void __launch_bounds__(kBlockThreads, T::kResidents)
    linear_kernel(JobTable<LinearJob> jobs, LinearMode mode) {
  const auto [job, block] = jobs.find();
  if (job.shape.rows == 0) return;
  auto& shared = shared_memory<typename T::Shared>();
  const Tile<T> tile(job.shape, block);

#pragma unroll 4
  for (int q = 0; q < T::kQuads; ++q) {
    shared.sums[q][thread_id()] = mode.onto ? tile.read(job.out, q) : splat(kNothing);
  }
  for (int64_t first = 0; first < job.terms; first += kChainLength) {
    const Operand<T, float, Along::kTerms> left(input_row(job, tile.row) + first, job.terms,
                                                tile.rows);
    const auto right = weight_operand<T, Element, kBackward>(job, mode, tile, first);
    Quad chains[T::kQuads] = {};
    run_chains<T>(left, right, static_cast<int>(least(job.terms - first, kChainLength)), shared,
                  chains);
#pragma unroll
    for (int q = 0; q < T::kQuads; ++q) {
      shared.sums[q][thread_id()] = shared.sums[q][thread_id()] + chains[q];
    }
  }
#pragma unroll 2
  for (int q = 0; q < T::kQuads; ++q) {
    if (!tile.holds(q)) continue;
    const int64_t column = tile.column + T::column(q);
    tile.write(finished(job, shared.sums[q][thread_id()], column, mode.precision), job.out, q);
  }
}

// --- Few rows, as in decoding ---
// Reading the weights is then the whole cost, and tiles would leave most of the GPU idle. The
// chains of a sum do not depend on each other, so a block runs several at once and then adds them
// in order. A thread has one chain of kThinRows x 4 outputs.

constexpr int kThinRows = 8;
constexpr int kThinDepth = 16;     // weights that a thread reads before it uses the first
constexpr int64_t kMostThin = 32;  // rows of the average product

struct ThinShared {
  Quad chains[kThinRows][kBlockThreads];
  Quad sums[kThinRows][kBlockThreads];
};

// The quads of columns in a block: fewer, the more chains there are to run beside each other.
constexpr int thin_quads(int64_t terms) {
  int quads = kBlockThreads;
  while (quads > 8 && kBlockThreads / quads * kChainLength < terms) quads /= 2;
  return quads;
}

int thin_columns(int64_t terms) { return 4 * thin_quads(terms); }

// `weight` points to the thread's columns. Rows from `rows` on repeat the last one.
template <class Element>
__device__ __forceinline__ void run_thin_chains(const float* in, int64_t width, int rows,
                                                const Element* weight, int64_t pitch, Range terms,
                                                Quad (&chains)[kThinRows]) {
  const auto row = [&](int r) { return in + least(r, rows - 1) * width; };
  int64_t k = terms.begin;
  if (starts_quad(in) && width % 4 == 0) {
    for (; k + kThinDepth <= terms.end; k += kThinDepth) {
      decltype(read_raw(weight)) held[kThinDepth];
#pragma unroll
      for (int i = 0; i < kThinDepth; ++i) held[i] = read_raw(weight + (k + i) * pitch);
#pragma unroll
      for (int i = 0; i < kThinDepth; i += 4) {
#pragma unroll
        for (int r = 0; r < kThinRows; ++r) {
          const Quad x = widen(read_raw(row(r) + k + i));
#pragma unroll
          for (int e = 0; e < 4; ++e) chains[r] = fma(x[e], widen(held[i + e]), chains[r]);
        }
      }
    }
  }
#pragma unroll 1
  for (; k < terms.end; ++k) {
    const Quad w = widen(read_raw(weight + k * pitch));
#pragma unroll
    for (int r = 0; r < kThinRows; ++r) chains[r] = fma(row(r)[k], w, chains[r]);
  }
}

__device__ __forceinline__ void run_thin_chains(const float* in, int64_t width, int rows,
                                                const QuantizedWeight& weight, int column,
                                                Range terms, Quad (&chains)[kThinRows]) {
#pragma unroll 1
  for (auto k = static_cast<int>(terms.begin); k < terms.end; k += kCellInputs) {
    QuantizedWeight::Cell cells[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) cells[e] = weight.read(column + e, k);
#pragma unroll
    for (int i = 0; i < kCellInputs; ++i) {
      Quad w;
#pragma unroll
      for (int e = 0; e < 4; ++e) w[e] = weight.weight(cells[e], i);
#pragma unroll
      for (int r = 0; r < kThinRows; ++r)
        chains[r] = fma(in[least(r, rows - 1) * width + k + i], w, chains[r]);
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kBlockThreads, 2)
    thin_linear_kernel(JobTable<LinearJob> jobs, LinearMode mode) {
  const auto [job, block] = jobs.find();
  if (job.shape.rows == 0) return;
  auto& shared = shared_memory<ThinShared>();
  const int quads = thin_quads(job.terms);
  const int ways = kBlockThreads / quads;
  const int64_t down = ceil_div(job.shape.rows, kThinRows);
  const Range rows = piece(block % down, kThinRows, job.shape.rows);
  const int64_t column = (block / down * quads + thread_id() % quads) * 4;
  const bool inside = column < job.shape.cols;
  const int way = thread_id() / quads;
  const int64_t count = ceil_div(job.terms, kChainLength);

  for (int64_t first = 0; first < count; first += ways) {
    Quad chains[kThinRows] = {};
    if (inside) {
      const float* in = input_row(job, rows.begin);
      const auto height = static_cast<int>(rows.size());
      const Range terms = piece(first + way, kChainLength, job.terms);
      if constexpr (std::is_same_v<Element, QuantizedWeight>) {
        run_thin_chains(in, job.terms, height, {job, mode}, static_cast<int>(column), terms,
                        chains);
      } else {
        run_thin_chains(in, job.terms, height,
                        reinterpret_cast<const Element*>(job.weight.values) + column,
                        pitch_of(job.shape.cols), terms, chains);
      }
    }
#pragma unroll
    for (int r = 0; r < kThinRows; ++r) shared.chains[r][thread_id()] = chains[r];
    __syncthreads();
    for (int r = way; inside && r < rows.size(); r += ways) {
      Quad sum = first == 0 ? splat(kNothing) : shared.sums[r][thread_id()];
      for (int i = 0; i < least(count - first, ways); ++i) {
        sum = sum + shared.chains[r][i * quads + thread_id() % quads];
      }
      shared.sums[r][thread_id()] = sum;
      if (first + ways < count) continue;
      store(finished(job, sum, column, mode.precision),
            job.out + (rows.begin + r) * job.shape.cols + column, job.shape.cols - column);
    }
    __syncthreads();
  }
}

template <class T, class Element>
LinearKernel tiled(bool backward) {
  return {backward ? linear_kernel<T, Element, true> : linear_kernel<T, Element, false>,
          kBlockThreads, sizeof(typename T::Shared), T::kSide, [](int64_t) { return T::kSide; }};
}

template <class Element>
LinearKernel chosen(std::span<const TileGrid> shapes, bool backward, int multiprocessors) {
  if (!backward &&
      (mean_rows(shapes) <= kMostThin ||
       count_tiles(shapes, SmallTile::kSide, SmallTile::kSide) < multiprocessors / 2)) {
    return {thin_linear_kernel<Element>, kBlockThreads, sizeof(ThinShared), kThinRows,
            thin_columns};
  }
  // A large tile has no registers left for widening codes.
  if constexpr (!std::is_same_v<Element, QuantizedWeight>) {
    if (suits_large_tiles(shapes, multiprocessors)) return tiled<LargeTile, Element>(backward);
  }
  return tiled<SmallTile, Element>(backward);
}

}  // namespace

LinearKernel fma_linear_kernel(std::span<const TileGrid> shapes, const LinearMode& mode,
                               int multiprocessors) {
  if (mode.coding) return chosen<QuantizedWeight>(shapes, mode.backward, multiprocessors);
  return mode.format == WeightFormat::kFloat32
             ? chosen<float>(shapes, mode.backward, multiprocessors)
             : chosen<uint16_t>(shapes, mode.backward, multiprocessors);
}

}  // namespace zerodrift::gpu
