#include "cuda/gpu_cases.h"

#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "base/scalar_math.h"
#include "kernels/cuda/make_cuda_device.h"
#include "kernels/cuda/runtime.h"
#include "kernels/mma.h"
#include "learn/micro_batch.h"
#include "model/mixers/batch_kv.h"

namespace zerodrift::test {
namespace {

Packed packed(Trial& t, const Tensor& source, WeightFormat format) {
  const Packing packing{source, t.device.empty_packed(source.rows(), source.cols(), format)};
  t.device.pack({&packing, 1});
  return packing.target;
}

// Enough ragged matrices of 2 x 2 large tiles to fill the GPU, with whole quads and without.
void large_tiles(Trial& t) {
  const int64_t side = t.cycle({204, 204, 197});
  const int64_t terms = t.cycle({276, 40, 21});
  const WeightFormat stored = t.variant % 2 == 0 && !t.device.uses_tensor_cores()
                                  ? WeightFormat::kFloat32
                                  : WeightFormat::kBfloat16;
  std::deque<Packed> weights;
  std::vector<Product> forward;
  std::vector<Product> backward;
  std::vector<WeightGradient> sums;
  for (int i = 0; 4 * i < gpu::multiprocessors(); ++i) {
    const Packed& wide = weights.emplace_back(packed(t, t.input(side, terms), stored));
    forward.push_back({t.input(200, terms), &wide, t.poisoned(200, side), t.input(1, side)});
    const Packed& tall = weights.emplace_back(packed(t, t.input(terms, side), stored));
    backward.push_back({t.input(200, side), &tall, t.input(200, terms)});
    sums.push_back({.dy = t.input(40, side),
                    .x = t.input(40, side),
                    .chains = {{.rows = {30, 40}, .resumes = true, .follows = true},
                               {.rows = {21, 30}, .follows = true, .closes_pack = true},
                               {.rows = {4, 21}},
                               {.rows = {0, 4}, .suspends = true, .follows = true}},
                    .total = t.input(side, side),
                    .partial = t.input(side, side),
                    .chain = t.input(side, side)});
  }
  t.device.linear(forward, t.precision());
  t.device.linear_backward(backward, true);
  t.device.weight_gradient(sums);
  for (size_t i = 0; i < sums.size(); ++i) {
    t.keep("y", forward[i].y);
    t.keep("x", backward[i].x);
    t.keep("total", sums[i].total);
    t.keep("partial", sums[i].partial);
    t.keep("chain", sums[i].chain);
  }
}

// The same, and the tiles between, with quantised weights.
void large_quantized_tiles(Trial& t) {
  const int64_t rows = t.cycle({200, 40, 3});
  const Coding coding{t.cycle({Codebook::kNf4, Codebook::kE4m3, Codebook::kE2m1}), 8};
  const Packed weight = t.quantized(204, 200, coding, WeightFormat::kBfloat16);
  std::vector<Product> products;
  for (int i = 0; 4 * i < gpu::multiprocessors() * (rows < 16 ? 2 : 1); ++i) {
    products.push_back({t.input(rows, 200), &weight, t.poisoned(rows, 204)});
  }
  t.device.linear(products, t.precision());
  t.device.linear_backward(products, false);
  for (const Product& product : products) {
    t.keep("y", product.y);
    t.keep("x", product.x);
  }
}

// More chains than a block runs at once.
void long_sums(Trial& t) {
  const int64_t terms = 17 * kChainLength + t.cycle({20, 3});
  const Packed weight = packed(t, t.input(37, terms), t.weight_format());
  const Product product{t.input(9, terms), &weight, t.poisoned(9, 37)};
  t.device.linear({&product, 1}, Precision::kFloat32);
  t.keep("y", product.y);

  WeightGradient sum{.x = t.input(120, 35), .total = t.input(1, 35)};
  for (int64_t row = 0; row < 120; row += 3) {
    sum.chains.push_back({.rows = {row, row + 3}, .closes_pack = true});
  }
  t.device.weight_gradient({&sum, 1});
  t.keep("total", sum.total);
}

// Products that round to -0, which the padding of a stage must not turn into +0.
void negative_zeros(Trial& t) {
  const int64_t rows = t.cycle({2, 40});
  const Packed weight = packed(t, t.tensor(std::vector(15, 1e-30F), 5), WeightFormat::kFloat32);
  const Product product{t.tensor(std::vector(rows * 5, -1e-30F), 5), &weight, t.poisoned(rows, 3)};
  t.device.linear({&product, 1}, Precision::kFloat32);
  t.keep("y", product.y);
}

// Heads of several patches and slabs, and more queries to a tile than a patch holds. In the
// portable arithmetic, the infinite value may reach only the queries that see it.
void wide_heads(Trial& t) {
  const bool portable = !t.device.uses_tensor_cores();
  const auto shape = t.cycle<HeadShape>({{3, 1, 134}, {1, 1, portable ? 260 : 256}});
  const TrajectoryGroup group{0, Tokens(t.cycle({70, 35})), {{Tokens(5)}}};
  const MicroBatch batch({&group, 1}, {.packs = {{0}}, .runs_last_token = true},
                         {.chunk_rows = 1024});
  const BatchKv pages(batch.sequences);
  const PagedRows rows = pages.locate(batch.chunks.front().rows);
  const Tensor q = t.input(rows.size(), shape.heads * shape.head_dim);
  const Tensor k = t.input(rows.size(), shape.head_dim);
  const Tensor v = t.input(rows.size(), shape.head_dim);
  if (portable) t.device.upload(std::array{math::kInfinity}, v.slice({14, 15}).elements({3, 4}));
  const Attention attention{
      .q = q,
      .cache = {t.device.cast(t.poisoned(pages.pages(), shape.page_elements()), t.cache_dtype()),
                shape},
      .tiles = rows.tiles,
      .scale = 0.1F,
      .window = 9,
      .y = t.poisoned_like(q),
      .softmax = t.poisoned(q.rows(), 2 * shape.heads)};
  const AttentionGradients grads{t.input(q.rows(), q.cols()), rows.spans, t.poisoned_like(q),
                                 t.input(k.rows(), k.cols()), t.input(k.rows(), k.cols())};
  t.device.store_kv(k, v, rows.slots, attention.cache);
  t.device.attend(attention, Precision::kFloat32);
  t.device.attend_backward(attention, grads);
  for (const Tensor& result : {attention.y, attention.softmax, grads.dq, grads.dk, grads.dv}) {
    t.keep("result", result);
  }
}

// Sequences with fewer pages than a block has warps, with more, and with more than it keeps the
// scores of.
void decoding(Trial& t) {
  const auto shape = t.cycle<HeadShape>({{10, 1, 8}, {4, 2, 24}, {1, 1, 200}, {2, 1, 16}});
  const std::vector<int32_t> table = t.dice.permutation(20);
  const int64_t length = t.cycle({1270, 700, 130, 1100});
  const KvCache cache{t.device.cast(t.poisoned(20, shape.page_elements()), t.cache_dtype()), shape};
  PagedRows stored;
  for (int64_t position = 0; position < length; ++position)
    stored.append({position, position + 1}, table.data());
  const int64_t width = shape.kv_heads * shape.head_dim;
  t.device.store_kv(t.input(length, width), t.input(length, width), stored.slots, cache);
  PagedRows rows;
  for (const int64_t position : {length - 1, int64_t{0}, int64_t{64}})
    rows.append({position, position + 1}, table.data());
  const Tensor q = t.input(rows.size(), shape.heads * shape.head_dim);
  const Attention attention{q,
                            cache,
                            rows.tiles,
                            0.3F,
                            t.cycle({0, 0, 0, 150}),
                            t.poisoned_like(q),
                            t.poisoned(q.rows(), 2 * shape.heads)};
  t.device.attend(attention, t.precision());
  t.keep("y", attention.y);
  t.keep("softmax", attention.softmax);
}

// More blocks of a row sum than teams, and ids of five digits.
void large_vocabulary(Trial& t) {
  Filter filter = t.cycle<Filter>({{}, {.top_k = 66000, .top_p = 0.99, .min_p = 1e-4F}});
  filter.vocabulary = 70001;
  std::vector<float> logits = t.values(filter.vocabulary);
  for (float& logit : logits) logit = std::round(logit);
  TokenScore score;
  t.device.sample(t.tensor(logits, filter.vocabulary), filter, std::array{0.97}, {&score, 1});
  t.keep("score", {static_cast<double>(score.token), score.logprob, score.entropy,
                   static_cast<double>(static_cast<uint32_t>(score.last_kept))});
}

void routes_with_nans(Trial& t) {
  std::vector<float> logits = t.values(int64_t{6} * 40);
  for (const int i : {0, 41, 119, 130, 131}) logits[i] = kPoison;
  std::vector<int32_t> experts(size_t{6} * 3);
  const Routing routing{.scores = RouterScores::kNormalisedSigmoid,
                        .logits = t.tensor(logits, 40),
                        .experts = experts,
                        .weights = t.poisoned(6, 3)};
  t.device.route(routing, Precision::kFloat32);
  t.keep("experts", std::vector<double>(experts.begin(), experts.end()));
  t.keep("weights", routing.weights);
}

// XXH3 changes its method at 8, 16, 128 and 240 bytes, and has stripes of 64 in blocks of 1024.
void digests_of_every_length(Trial& t) {
  const Tensor values = t.input(1, 600);
  std::vector<Tensor> tensors;
  for (int64_t size = 1; size < 530; ++size) tensors.push_back(values.elements({3, 3 + size}));
  for (const Digest& digest : t.device.leaf_digests(tensors)) {
    const std::string hex = digest.hex();
    t.keep("digest", std::vector<double>(hex.begin(), hex.end()));
  }
}

}  // namespace

std::span<const OpCase> gpu_cases() {
  static const std::vector<OpCase> kCases = [] {
    std::vector<OpCase> cases = {{"long_sums", long_sums, 2, true, true},
                                 {"decoding", decoding, 4, true, true},
                                 {"negative_zeros", negative_zeros, 2},
                                 {"large_tiles", large_tiles, 3, true, true},
                                 {"large_quantized_tiles", large_quantized_tiles, 3, false, true},
                                 {"wide_heads", wide_heads, 2, false, true},
                                 {"large_vocabulary", large_vocabulary, 2},
                                 {"routes_with_nans", routes_with_nans, 1, false},
                                 {"digests_of_every_length", digests_of_every_length, 1}};
    cases.insert(cases.end(), op_cases().begin(), op_cases().end());
    return cases;
  }();
  return kCases;
}

std::string difference_on_cuda(const OpCase& op, Arithmetic arithmetic) {
  static std::map<std::pair<std::string, Arithmetic>, std::vector<std::vector<Result>>> known;
  std::vector<std::vector<Result>>& expected = known[{op.name, arithmetic}];
  const auto reference = make_device("reference", 1, arithmetic);
  // On a GPU, only the second count gives these small cases the tiles of larger work.
  for (const int multiprocessors :
       std::set{gpu::multiprocessors(), std::min(gpu::multiprocessors(), 4)}) {
    // With no probe, whose kernel may be what is wrong.
    const auto cuda = make_cuda_device(arithmetic, multiprocessors);
    for (int64_t variant = 0; variant < op.variants; ++variant) {
      if (variant == std::ssize(expected)) expected.push_back(op.run(*reference, variant));
      const std::string difference = first_difference(expected[variant], op.run(*cuda, variant));
      if (difference.empty()) continue;
      return fmt::format("{} in {} on {} multiprocessors, variant {}: {}", op.name,
                         name_of(arithmetic), multiprocessors, variant, difference);
    }
  }
  return "";
}

}  // namespace zerodrift::test
