// Attention for one new position of each sequence, whose whole cost is reading the cache. Pages are
// separate chains, so each warp of a block takes its own, straight from global memory, and the
// block then adds them in order. The grid does not depend on the sequences' lengths.
#include "kernels/cuda/attention.h"
#include "kernels/cuda/panels.h"

namespace zerodrift::gpu {
namespace {

constexpr int kQueries = 8;  // of one key head, in a block
constexpr int kPageWarps = 8;
constexpr int kKeptPages = 2 * kPageWarps;  // longer sequences compute their scores twice
constexpr int kPage = kPageSize;
static_assert(kQueries == kPageWarps && kHeadSlab == 4 * kWarp);

// The spare columns stagger the banks.
struct DecodeShared {
  alignas(16) float chains[kPageWarps][kQueries][kHeadSlab + 4];
  alignas(16) float weights[kKeptPages][kQueries][kPage + 4];
  float q[kQueries][kWidestSharedHead + 4];
  float maxima[kPageWarps][kQueries];
};

// Rows `begin` to `end` of a matrix in the cache, as far as the first 64 of their `cols` columns.
// Rows begin on multiples of 8 elements, and `cols` is one.
template <class Element>
struct CacheRows {
  const Element* data;
  int pitch;
  int begin;
  int end;
  int cols;
};

// Each engine's multiply() has a warp write out[u][c], the chain over k of left[u][k] *
// right[k][c].
template <class Stored>
struct FmaEngine {
  using Element = Stored;
  static constexpr int kResidents = 2;  // blocks that share a multiprocessor's registers

  template <int kLeft, int kOut>
  __device__ static void multiply(const float (*left)[kLeft], const CacheRows<Element>& right,
                                  float (*out)[kOut], int first_column) {
    const int column = 4 * lane_id();
    const int first = warp_lane() / kTeam * 4;
    if (column >= right.cols) return;
    Quad chains[4] = {};
#pragma unroll 8
    for (int k = right.begin; k < right.end; ++k) {
      const Quad b = widen(read_raw(right.data + k * right.pitch + column));
#pragma unroll
      for (int u = 0; u < 4; ++u) chains[u] = fma(left[first + u][k], b, chains[u]);
    }
#pragma unroll
    for (int u = 0; u < 4; ++u)
      *reinterpret_cast<Quad*>(&out[first + u][first_column + column]) = chains[u];
  }
};

// A thread reads eight neighbouring columns of the four rows that its right operands need. They go
// to eight fragments, so column n of fragment j is the matrix's column 8n + j.
struct MmaEngine {
  using Element = uint16_t;
  static constexpr int kResidents = 1;

  // `left` is finite up to the next multiple of 16.
  template <int kLeft, int kOut>
  __device__ static void multiply(const float (*left)[kLeft], const CacheRows<Element>& right,
                                  float (*out)[kOut], int first_column) {
    const int group = warp_lane() / 4;
    Quad chains[8] = {};
#pragma unroll 4
    for (int first = right.begin / 16 * 16; first < right.end; first += 16) {
      const int term = first + fragment_column(0);
      uint32_t words[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = term + i / 2 * 8 + i % 2;
        const bool inside = right.begin <= k && k < right.end && 8 * group < right.cols;
        const uint4 raw =
            inside ? __ldg(reinterpret_cast<const uint4*>(right.data + k * right.pitch) + group)
                   : uint4{};
        words[i][0] = raw.x;
        words[i][1] = raw.y;
        words[i][2] = raw.z;
        words[i][3] = raw.w;
      }
      const float* own = left[group] + term;
      const uint32_t a[4] = {pack_bfloat16(own[0], own[1]), 0, pack_bfloat16(own[8], own[9]), 0};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const auto pair = [&](int i) {
          return __byte_perm(words[i][j / 2], words[i + 1][j / 2], j % 2 == 0 ? 0x5410 : 0x7632);
        };
        mma_sync(chains[j].values, a, pair(0), pair(2));
      }
    }
    for_fragments<8, 2>([&](int j, int e) {
      out[group][first_column + 8 * fragment_column(e) + j] = chains[j][e];
    });
  }
};

template <class Engine>
__global__ void __launch_bounds__(kPageWarps* kWarp, Engine::kResidents)
    decode_kernel(JobTable<QueryJob> jobs, AttentionView attention, Precision precision) {
  using Element = typename Engine::Element;
  const Placed<QueryJob> placed = jobs.find();
  DecodeShared& shared = shared_memory<DecodeShared>();
  const int64_t kv_heads = attention.cache.shape.kv_heads;
  const Queries queries(attention, placed.job.tile, placed.block % kv_heads);
  const int slab = static_cast<int>(placed.block / kv_heads) * kHeadSlab;
  const auto width = static_cast<int>(attention.cache.shape.head_dim);
  const Range keys = queries.keys(0, 0);
  const auto first_page = static_cast<int>(keys.begin / kPage);
  const int pages = static_cast<int>(ceil_div(keys.end, kPage)) - first_page;

  // Besides its pages, a warp has one query's input and output.
  const int query = placed.job.first + warp_id();
  for (int c = warp_lane(); c < round_up(width, kMmaDepth); c += kWarp) {
    const bool inside = query < queries.count() && c < width;
    shared.q[warp_id()][c] = inside ? attention.q[queries.head(query) * width + c] : 0.0F;
  }
  __syncthreads();

  const auto seen_in = [&](int i) {
    return keys.shifted(-(first_page + i) * kPageSize).within({0, kPage});
  };
  const auto values_of = [&](int i) {
    return reinterpret_cast<const Element*>(
        attention.cache.values(queries.page(first_page + i), queries.kv_head()).address);
  };
  const auto score = [&](int i) {
    const CacheRows<Element> page{values_of(i) + width * kPage, kPage, 0, width,
                                  static_cast<int>(round_up(seen_in(i).end, 8))};
    Engine::multiply(shared.q, page, shared.weights[i % kKeptPages], 0);
    __syncwarp(kWholeWarp);
  };
  // Calls body(score, seen) on this thread's share of a page: four threads have a query.
  const auto for_scores = [&](int i, const auto& body) {
    const Range seen = seen_in(i);
    float* row = shared.weights[i % kKeptPages][warp_lane() / 4];
#pragma unroll 4
    for (int key = warp_lane() % 4; key < kPage; key += 4)
      body(row[key], seen.begin <= key && key < seen.end);
  };
  const auto maximum_of = [&](int u) {
    float best = -math::kInfinity;
    for (const auto& of_warp : shared.maxima) best = Larger()(best, of_warp[u]);
    return best + 0.0F;
  };

  float best = -math::kInfinity;
  for (int i = warp_id(); i < pages; i += kPageWarps) {
    score(i);
    for_scores(i, [&](float value, bool seen) {
      best = seen ? Larger()(best, value * attention.scale) : best;
    });
  }
  best = largest_of_four(best);
  if (warp_lane() % 4 == 0) shared.maxima[warp_id()][warp_lane() / 4] = best;
  __syncthreads();
  const float maximum = maximum_of(warp_lane() / 4);

  Quad sum{};
  float lane = 0;
  double total = 0;
  for (int round = 0; round < pages; round += kPageWarps) {
    if (const int i = round + warp_id(); i < pages) {
      if (pages > kKeptPages) score(i);
      for_scores(i, [&](float& value, bool seen) {
        value = seen ? math::exp(value * attention.scale - maximum) : 0.0F;
      });
      __syncwarp(kWholeWarp);
      const Range seen = seen_in(i);
      for (int c = slab; c < least(width, slab + kHeadSlab); c += kPage) {
        const CacheRows<Element> page{values_of(i) + c, width, static_cast<int>(seen.begin),
                                      static_cast<int>(seen.end), width - c};
        Engine::multiply(shared.weights[i % kKeptPages], page, shared.chains[warp_id()], c - slab);
      }
    }
    __syncthreads();
    for (int i = round; i < least(pages, round + kPageWarps); ++i) {
      sum = sum +
            *reinterpret_cast<const Quad*>(&shared.chains[i - round][warp_id()][4 * warp_lane()]);
      for (int key = lane_id(); key < kPage; key += kTeam)
        lane += shared.weights[i % kKeptPages][warp_id()][key];
      if ((first_page + i + 1) * kPage % kRowBlock != 0 && i + 1 < pages) continue;
      total += team_sum(lane);
      lane = 0;
    }
    __syncthreads();
  }

  if (query >= queries.count()) return;
  const int64_t head = queries.head(query);
  const float scale = scalar::inverse(total);
  const int c = slab + 4 * warp_lane();
  if (c < width) store(rounded(sum * splat(scale), precision), attention.y + head * width + c, 4);
  if (c > 0) return;
  attention.softmax[2 * head] = maximum_of(warp_id());
  attention.softmax[2 * head + 1] = scale;
}

}  // namespace

void attend_decoding(const AttentionCall& call, Arithmetic arithmetic, Precision precision) {
  auto* kernel = decode_kernel<MmaEngine>;
  if (arithmetic == Arithmetic::kPortable) {
    const bool narrow = call.attention().cache.pages.dtype() == DType::kBfloat16;
    kernel = narrow ? decode_kernel<FmaEngine<uint16_t>> : decode_kernel<FmaEngine<float>>;
  }
  call.query_jobs(kQueries).launch(kernel, kPageWarps * kWarp, sizeof(DecodeShared), call.view(),
                                   precision);
}

}  // namespace zerodrift::gpu
