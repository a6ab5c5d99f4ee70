#include "kernels/cuda/attention.h"

#include <algorithm>
#include <map>

#include "kernels/cuda/cuda_device.h"

namespace zerodrift::gpu {
namespace {

__global__ void store_kv_kernel(CacheView cache, const float* k, const float* v,
                                const KvSlot* slots, int64_t count) {
  const int64_t width = cache.shape.head_dim;
  const int64_t cols = cache.shape.kv_heads * width;
  if (item_id() >= count * cols) return;
  const auto [row, page, offset] = slots[item_id() / cols];
  const int64_t i = item_id() % cols;
  (cache.keys(page, i / width) + (i % width * kPageSize + offset)).put(k[row * cols + i]);
  (cache.values(page, i / width) + (offset * width + i % width)).put(v[row * cols + i]);
}

__global__ void means_kernel(AttentionView attention, AttentionGradientsView grads, int64_t heads,
                             Precision dy_precision) {
  const int64_t head = team_item_id();
  if (head >= heads) return;
  const int64_t width = attention.cache.shape.head_dim;
  const double mean = row_sum(width, [&](int64_t c) {
    return scalar::rounded(grads.dy[head * width + c], dy_precision) *
           attention.y[head * width + c];
  });
  if (lane_id() == 0) grads.means[head] = static_cast<float>(mean);
}

void check_heads(const Device& device, const KvCache& cache) {
  if (!device.uses_tensor_cores()) return;
  ZD_CHECK(cache.pages.dtype() == DType::kBfloat16);
  if (cache.shape.head_dim > kWidestSharedHead) {
    fail(
        "the model's heads are {} wide, but on a GPU's tensor cores they can be at most {}; use "
        "arithmetic portable",
        cache.shape.head_dim, kWidestSharedHead);
  }
}

}  // namespace

AttentionCall::AttentionCall(const Attention& attention, std::span<const QueryTile> tiles)
    : attention_(attention), host_tiles_(tiles) {
  // The tiles of a sequence share its table.
  std::map<const int32_t*, Range> tables;
  for (const QueryTile& tile : tiles) {
    int64_t& length = tables[tile.pages].end;
    length = std::max(length, ceil_div(tile.position + tile.rows.size(), kPageSize));
  }
  std::vector<int32_t> pages;
  for (auto& [table, place] : tables) {
    place = place.shifted(std::ssize(pages));
    pages.insert(pages.end(), table, table + place.size());
  }
  pages_.emplace(pages);
  std::vector<QueryTile> moved(tiles.begin(), tiles.end());
  for (QueryTile& tile : moved) tile.pages = pages_->data() + tables[tile.pages].begin;
  tiles_.emplace(moved);
}

AttentionView AttentionCall::view() const {
  return {.q = attention_.q.data(),
          .cache = CacheView(attention_.cache),
          .tiles = tiles_->data(),
          .scale = attention_.scale,
          .window = attention_.window,
          .y = attention_.y.data(),
          .softmax = attention_.softmax.data()};
}

int64_t AttentionCall::blocks_per_job(int slab) const {
  return attention_.cache.shape.kv_heads * ceil_div(attention_.cache.shape.head_dim, slab);
}

JobList<QueryJob> AttentionCall::query_jobs(int queries) const {
  JobList<QueryJob> jobs;
  for (int32_t tile = 0; tile < std::ssize(host_tiles_); ++tile) {
    const int64_t count = host_tiles_[tile].rows.size() * attention_.cache.shape.group();
    for (int32_t first = 0; first < count; first += queries) {
      jobs.add({tile, first}, blocks_per_job());
    }
  }
  return jobs;
}

void CudaDevice::store_kv(const Tensor& k, const Tensor& v, std::span<const KvSlot> slots,
                          const KvCache& cache) {
  launch(store_kv_kernel, thread_each(std::ssize(slots) * k.cols()), CacheView(cache), k.data(),
         v.data(), Array<KvSlot>(slots).data(), std::ssize(slots));
}

void CudaDevice::attend(const Attention& attention, Precision precision) {
  check_heads(*this, attention.cache);
  const int64_t width = attention.cache.shape.head_dim;
  std::vector<QueryTile> decoding;
  std::vector<QueryTile> others;
  for (const QueryTile& tile : attention.tiles) {
    const bool decodes = tile.rows.size() == 1 && width % 8 == 0 && width <= kWidestSharedHead;
    (decodes ? decoding : others).push_back(tile);
  }
  if (!decoding.empty()) attend_decoding({attention, decoding}, arithmetic(), precision);
  if (others.empty()) return;
  const AttentionCall call(attention, others);
  uses_tensor_cores() ? attend_by_mma(*this, call, precision) : attend_by_fma(call, precision);
}

// Queries and keys get their gradients from kernels of their own, each of which computes the scores
// again. Every gradient then has one owner, and nothing is scattered.
void CudaDevice::attend_backward(const Attention& attention, const AttentionGradients& grads) {
  check_heads(*this, attention.cache);
  const AttentionCall call(attention, attention.tiles);
  const int64_t heads = attention.q.rows() * attention.cache.shape.heads;
  const Array<float> means(heads);
  const AttentionGradientsView view{grads.dy.data(), means.data(), grads.dq.data(), grads.dk.data(),
                                    grads.dv.data()};
  launch(means_kernel, team_each(heads), call.view(), view, heads, operand_precision(arithmetic()));
  uses_tensor_cores() ? attend_backward_by_mma(*this, call, grads, view)
                      : attend_backward_by_fma(call, grads.spans, view);
}

}  // namespace zerodrift::gpu
