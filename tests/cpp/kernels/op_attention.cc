// Attention, over FP32 and BF16 caches whose unused slots hold poison.
#include "kernels/op_cases.h"
#include "learn/micro_batch.h"
#include "model/mixers/batch_kv.h"

namespace zerodrift::test::ops {
namespace {

// Sums that began at +0, and so hold no -0.
Tensor running_sums(Trial& t, const Tensor& like) {
  std::vector<float> sums = t.values(like.size());
  for (float& sum : sums) sum += 0.0F;
  return t.tensor(sums, like.cols());
}

// A layer's keys and values, stored, and sums for their gradients.
struct Layer {
  Layer(Trial& t, const HeadShape& shape, int64_t keys, int64_t pages)
      : cache{t.device.cast(t.poisoned(pages, shape.page_elements()), t.cache_dtype()), shape},
        k(t.input(keys, shape.kv_heads * shape.head_dim)),
        v(t.input(keys, k.cols())),
        dk(running_sums(t, k)),
        dv(running_sums(t, v)),
        // The large scale sends most weights to exactly 0.
        scale(t.dice.pick({0.3F, 0.3F, 25.0F})),
        window(t.dice.pick({0, 0, 0, 1, 5, 64, 70})) {}

  void attend(Trial& t, const PagedRows& rows) const {
    const HeadShape& shape = cache.shape;
    const Tensor q = t.input(rows.size(), shape.heads * shape.head_dim);
    const Attention attention{q,
                              cache,
                              rows.tiles,
                              scale,
                              window,
                              t.poisoned_like(q),
                              t.poisoned(q.rows(), 2 * shape.heads)};
    const AttentionGradients gradients{t.input(q.rows(), q.cols()), rows.spans, t.poisoned_like(q),
                                       dk, dv};
    t.device.attend(attention, t.precision());
    t.device.attend_backward(attention, gradients);
    t.keep("y", attention.y);
    t.keep("softmax", attention.softmax);
    t.keep("dq", gradients.dq);
    t.keep("dk", dk);
    t.keep("dv", dv);
  }

  KvCache cache;
  Tensor k;
  Tensor v;
  Tensor dk;
  Tensor dv;
  float scale;
  int64_t window;
};

// A sequence's last `queries` positions attend.
struct Tail {
  int64_t length;
  int64_t queries;
};

}  // namespace

// Decode steps and prompt chunks of unrelated sequences, on pages in no order.
void attend_sequences(Trial& t) {
  const auto shape = t.cycle<HeadShape>(
      {{1, 1, 2}, {4, 2, 6}, {3, 3, 16}, {7, 1, 10}, {2, 1, 36}, {2, 2, 64}, {2, 1, 128}});
  std::vector<Tail> tails = {t.cycle<Tail>({{1030, 8}, {66, 35}, {1, 1}, {129, 2}})};
  for (int64_t more = t.dice.between(0, 4); more > 0; --more) {
    tails.push_back({t.dice.pick({2, 17, 63, 64, 65, 200}), 1});
  }
  int64_t keys = 0;
  int64_t pages = 1;
  for (const Tail& tail : tails) {
    keys += tail.length;
    pages += ceil_div(tail.length, kPageSize);
  }
  const Layer layer(t, shape, keys, pages);
  const std::vector<int32_t> shuffled = t.dice.permutation(pages);

  PagedRows stored;
  PagedRows rows;
  const int32_t* table = shuffled.data();
  for (const auto& [length, queries] : tails) {
    const int64_t first_key = stored.size();
    const int64_t first_tile = std::ssize(rows.tiles);
    for (int64_t position = 0; position < length; ++position) {
      stored.append({position, position + 1}, table);
    }
    for (int64_t i = 0; i * kQueryTile < queries; ++i) {
      const Range tile = piece(i, kQueryTile, queries);
      rows.append(tile.shifted(length - queries), table);
    }
    for (int64_t page = 0; page * kPageSize < length; ++page) {
      rows.spans.push_back({piece(page, kPageSize, length),
                            first_key + page * kPageSize,
                            {first_tile, std::ssize(rows.tiles)}});
    }
    table += ceil_div(length, kPageSize);
  }
  t.device.store_kv(layer.k, layer.v, stored.slots, layer.cache);
  layer.attend(t, rows);
}

// The learner's layout: completions that share a prompt's pages, whole or in chunks.
void attend_groups(Trial& t) {
  TrajectoryGroup group{.prompt = Tokens(t.cycle({1, 31, 64, 65, 70, 9, 130}))};
  for (int64_t left = t.dice.between(1, 3); left > 0; --left) {
    group.trajectories.push_back({Tokens(t.dice.pick({1, 2, 20, 33, 45}))});
  }
  const MicroBatch batch({&group, 1}, {.packs = {{0}}, .runs_last_token = true},
                         {.chunk_rows = t.variant % 2 == 0 ? 1024 : kQueryTile});
  const BatchKv pages(batch.sequences);
  const Layer layer(t, t.dice.pick<HeadShape>({{2, 1, 6}, {4, 2, 4}, {1, 1, 18}}), batch.size(),
                    pages.pages());
  for (const Chunk& chunk : batch.chunks) {
    t.device.store_kv(layer.k.slice(chunk.range), layer.v.slice(chunk.range),
                      pages.locate(chunk.rows).slots, layer.cache);
  }
  for (size_t i = batch.chunks.size(); i-- > 0;)
    layer.attend(t, pages.locate(batch.chunks[i].rows));
}

}  // namespace zerodrift::test::ops
