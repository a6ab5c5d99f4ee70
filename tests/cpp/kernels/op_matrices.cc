// Matrix products, and passes over whole models.
#include <cmath>
#include <deque>
#include <numeric>

#include "kernels/op_cases.h"

namespace zerodrift::test::ops {
namespace {

struct ProductShape {
  int64_t rows;
  int64_t outputs;
  int64_t inputs;
};

// The first item of a call crosses one kind of edge; the others are small, as experts' are.
std::vector<ProductShape> product_shapes(Trial& t) {
  std::vector<ProductShape> shapes = {t.cycle<ProductShape>({{1, 1, 1},
                                                             {1, 300, 513},
                                                             {2, 67, 256},
                                                             {3, 257, 255},
                                                             {5, 33, 1030},
                                                             {6, 16, 257},
                                                             {7, 1030, 17},
                                                             {13, 256, 64},
                                                             {32, 64, 128},
                                                             {33, 130, 70},
                                                             {129, 47, 65},
                                                             {390, 19, 31},
                                                             {800, 9, 13},
                                                             {0, 5, 5}})};
  for (int64_t more = t.dice.pick({0, 1, 9}); more > 0; --more) {
    shapes.push_back({t.dice.between(0, 15), t.dice.between(1, 70), t.dice.between(1, 70)});
  }
  return shapes;
}

// Packs them all in one call, over poison.
std::deque<Packed> packed_weights(Trial& t, const std::vector<ProductShape>& shapes) {
  std::deque<Packed> weights;
  std::vector<Packing> poison;
  std::vector<Packing> packings;
  for (const auto& [rows, outputs, inputs] : shapes) {
    weights.push_back(t.device.empty_packed(outputs, inputs, t.weight_format()));
    poison.push_back({t.poisoned(outputs, inputs), weights.back()});
    packings.push_back({t.input(outputs, inputs), weights.back()});
  }
  t.device.pack(poison);
  t.device.pack(packings);
  return weights;
}

// Goes on with an open group or starts one, closes some, and may leave one open: every order of
// flags that rows arriving in pieces can give. `carried` counts the open group's earlier rows.
std::vector<Chain> chains_over(Trial& t, int64_t rows, int64_t& carried) {
  std::vector<Chain> chains;
  for (int64_t begin = 0; begin < rows;) {
    const int64_t length = t.dice.pick({0, 1, 7, 100, 256, 300, 600});
    const Range run = Range{begin, begin + length}.within({0, rows});
    const bool closes = run.end < rows || t.dice.flip();
    int64_t end = run.end;
    while (end > run.begin || (closes && carried > 0)) {
      const int64_t count = std::min(kChainLength - carried % kChainLength, end - run.begin);
      const bool closing = closes && end - count == run.begin;
      chains.push_back({.rows = {end - count, end},
                        .resumes = carried % kChainLength != 0,
                        .suspends = !closing && (carried + count) % kChainLength != 0,
                        .follows = carried >= kChainLength,
                        .closes_pack = closing});
      end -= count;
      carried = closing ? 0 : carried + count;
    }
    begin = run.end;
  }
  return chains;
}

// Sizes around a vector, a block and a leaf.
constexpr std::array<int64_t, 7> kModelSizes = {1, 15, 1025, kLeafSize, 37, 2 * kLeafSize + 3, 16};

std::vector<AdamTensors> adam_tensors(Trial& t) {
  std::vector<AdamTensors> tensors;
  for (const int64_t size : kModelSizes) {
    // The small gradients' squares are denormal.
    const double deviation = t.dice.pick({1.0, 1e-3, 1e-21});
    std::vector<float> squares = t.values(size, deviation);
    for (float& value : squares) value *= value;
    tensors.push_back({t.input(1, size), t.input(1, size, deviation), t.input(1, size, deviation),
                       t.tensor(squares, size), t.dice.pick({0.0F, 1e-3F})});
  }
  return tensors;
}

constexpr AdamStep kAdamStep{0.7F, 0.1F, 0.999F, 0.001F, 3e-3F, 18.3F, 1e-8F};

}  // namespace

void memory(Trial& t) {
  const int64_t cols = t.cycle({1, 7, 64, 1031, 9001});
  const Tensor from = t.input(9, cols);
  const Tensor to = t.poisoned_like(from);
  t.device.copy(from.slice({0, 5}), to.slice({4, 9}));
  t.device.clear(to.slice({0, 1}));
  t.device.copy_all(std::array{Copy{from.slice({8, 9}), to.slice({1, 2})},
                               Copy{from.slice({0, 0}), to.slice({2, 2})},
                               Copy{from.slice({5, 7}), to.slice({2, 4})}});
  t.device.clear(Tensor());
  t.keep("to", to);
}

// To BF16, into the middle of a tensor; a copy in that type; and back.
void convert(Trial& t) {
  const Tensor wide = t.input(3, t.cycle({1, 5, 16, 37, 64, 20011}));
  const Tensor narrow = t.device.empty(5, wide.cols(), DType::kBfloat16);
  t.device.clear(narrow);
  t.device.convert(wide, narrow.slice({1, 4}));
  const Tensor copied = t.device.empty_like(narrow);
  t.device.copy(narrow, copied);
  const Tensor back = t.poisoned(5, wide.cols());
  t.device.convert(copied, back);
  t.keep("back", back);
}

void lookup(Trial& t) {
  const ProductShape shape{t.dice.between(1, 90), t.cycle({1, 16, 37, 300}), t.cycle({1, 19, 260})};
  const Tensor out = t.poisoned(shape.rows, shape.inputs);
  std::vector<int32_t> rows = t.dice.indices(shape.rows, shape.outputs);
  rows.back() = static_cast<int32_t>(shape.outputs - 1);
  t.device.lookup(packed_weights(t, {shape}).front(), rows, out);
  t.keep("out", out);
}

void linear(Trial& t) {
  const std::vector<ProductShape> shapes = product_shapes(t);
  const std::deque<Packed> weights = packed_weights(t, shapes);
  std::vector<Product> products;
  for (const auto& [rows, outputs, inputs] : shapes) {
    products.push_back({t.input(rows, inputs), &weights[products.size()], t.poisoned(rows, outputs),
                        t.dice.flip() ? t.input(1, outputs) : Tensor()});
  }
  for (const Precision precision : {Precision::kFloat32, Precision::kBfloat16}) {
    t.device.linear(products, precision);
    for (const Product& product : products) t.keep("y", product.y);
  }
}

// A device that adds a product in one pass gives the bits of two.
void added_products(Trial& t) {
  std::vector<ProductShape> shapes = product_shapes(t);
  for (ProductShape& shape : shapes) shape.inputs = std::min(shape.inputs, kChainLength);
  std::deque<Packed> weights = packed_weights(t, shapes);
  shapes.push_back({1, 70, 16});
  weights.push_back(t.quantized(70, 16, {Codebook::kNf4, 8}, WeightFormat::kBfloat16));
  const Precision precision = t.precision();
  const bool at_once = t.device.adds_products();
  std::vector<Tensor> sums;
  std::vector<Product> products;
  for (const auto& [rows, outputs, inputs] : shapes) {
    sums.push_back(t.input(rows, outputs));
    products.push_back({t.input(rows, inputs), &weights[products.size()],
                        at_once ? sums.back() : t.poisoned(rows, outputs),
                        t.dice.flip() ? t.input(1, outputs) : Tensor(), at_once});
  }
  t.device.linear(products, precision);
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!at_once) t.device.add(sums[i], 1, products[i].y, sums[i], precision);
    t.keep("y", sums[i]);
  }
}

// From the router to the experts' outputs and back, by a sort that stays on the device.
void grouped_linear(Trial& t) {
  const int64_t tokens = t.cycle({1, 3, 9, 70, 300});
  const int64_t experts = t.dice.pick({1, 5, 5, 70});
  const int64_t active = std::min<int64_t>(experts, t.dice.between(1, 3));
  const int64_t slots = tokens * active;
  const auto indices = [&](int64_t count) { return t.device.empty(count, 1, DType::kInt32); };
  const SortedSlots sorted{indices(slots), indices(slots), indices(experts + 1)};
  // A large bias sends every token to the same experts.
  const Routing routing{.logits = t.input(tokens, experts),
                        .bias = t.input(1, experts, t.dice.pick({0.0, 1.0, 100.0})),
                        .weights = t.poisoned(tokens, active)};
  t.device.route_and_sort(routing, sorted, t.precision());
  for (const Tensor& tensor : {sorted.sorted_row, sorted.token, sorted.offsets}) {
    std::vector<int32_t> values(tensor.size());
    t.device.download_bytes(tensor, std::as_writable_bytes(std::span(values)));
    t.keep("indices", std::vector<double>(values.begin(), values.end()));
  }

  const Tensor x = t.poisoned(slots, tokens < 70 ? t.dice.pick({20, 270}) : 9);
  t.device.combine(
      {t.input(tokens, x.cols()), Indices(sorted.token.data<int32_t>(), slots), 1, {}, true}, x,
      Precision::kFloat32);
  std::deque<std::deque<Packed>> weights;
  std::vector<GroupedProduct> products;
  for (const int64_t outputs : {t.dice.between(1, 70), int64_t{3}}) {
    GroupedProduct& product =
        products.emplace_back(GroupedProduct{.x = x, .y = t.poisoned(slots, outputs)});
    const std::vector<ProductShape> shapes(experts, {0, outputs, x.cols()});
    for (const Packed& weight : weights.emplace_back(packed_weights(t, shapes))) {
      product.weights.push_back(&weight);
      if (outputs != 3) product.biases.push_back(t.input(1, outputs));
    }
  }
  t.device.grouped_linear(products, sorted.offsets, t.precision());
  for (const GroupedProduct& product : products) t.keep("y", product.y);
}

// Sums that underflow, overflow, or meet an infinity or a NaN, beside ordinary ones.
void extreme_products(Trial& t) {
  const double scale = t.cycle({1e-14, 1e-20, 1e-23, 4e18});
  std::vector<float> inputs = t.values(int64_t{5} * 300, scale);
  std::fill_n(inputs.begin(), 100, 0.0F);
  std::fill_n(inputs.begin() + 1200, 300,
              1.99F);  // with the first weights, the largest sum there is
  inputs[317] = t.dice.pick({1.0F, INFINITY, kPoison});
  std::vector<float> weights = t.values(int64_t{40} * 300, scale);
  std::fill_n(weights.begin(), 300, t.dice.pick({1.99F, -1.99F}));
  const Packing packing{t.tensor(weights, 300),
                        t.device.empty_packed(40, 300, WeightFormat::kBfloat16)};
  t.device.pack({&packing, 1});
  const Product product{t.tensor(inputs, 300), &packing.target, t.poisoned(5, 40)};
  t.device.linear({&product, 1}, Precision::kFloat32);
  t.keep("y", product.y);
}

// Each codebook at each kind of edge, beside another coding and a plain weight in the same call.
void quantized_products(Trial& t) {
  const auto [rows, outputs, inputs] =
      t.cycle<ProductShape>({{1, 150, 576}, {2, 67, 264}, {9, 300, 32}, {53, 33, 288}, {1, 5, 8}});
  const auto group = static_cast<int32_t>(std::gcd(inputs, t.dice.pick({16, 64})));
  const Codebook codebook = t.cycle({Codebook::kNf4, Codebook::kE2m1, Codebook::kE4m3});
  const std::array weights = {
      t.quantized(outputs, inputs, {codebook, group}, WeightFormat::kBfloat16),
      t.quantized(outputs, inputs, {codebook, group}, WeightFormat::kFloat32),
      t.quantized(3, 24, {Codebook::kNf4, 8}, WeightFormat::kBfloat16),
      packed_weights(t, {{0, 7, 9}}).front()};
  std::vector<Product> products;
  for (const Packed& weight : weights) {
    products.push_back({t.input(rows, weight.inputs), &weight, t.poisoned(rows, weight.outputs),
                        t.dice.flip() ? t.input(1, weight.outputs) : Tensor()});
  }
  t.device.linear(products, t.precision());
  t.device.linear_backward(products, t.dice.flip());
  for (const Product& product : products) {
    t.keep("y", product.y);
    t.keep("x", product.x);
  }

  const std::array<int32_t, 3> ends = {0, static_cast<int32_t>(rows / 2),
                                       static_cast<int32_t>(rows)};
  const Tensor offsets = t.device.empty(3, 1, DType::kInt32);
  t.device.upload_bytes(std::as_bytes(std::span(ends)), offsets);
  const GroupedProduct experts{
      t.input(rows, inputs), {&weights[1], weights.data()}, t.poisoned(rows, outputs)};
  t.device.grouped_linear({&experts, 1}, offsets, t.precision());
  t.keep("experts", experts.y);
}

void linear_backward(Trial& t) {
  const std::vector<ProductShape> shapes = product_shapes(t);
  const std::deque<Packed> weights = packed_weights(t, shapes);
  std::vector<Product> products;
  for (const auto& [rows, outputs, inputs] : shapes) {
    products.push_back(
        {t.poisoned(rows, inputs), &weights[products.size()], t.input(rows, outputs)});
  }
  for (const bool onto : {false, true}) {
    t.device.linear_backward(products, onto);
    for (const Product& product : products) t.keep("x", product.x);
  }
}

void weight_gradient(Trial& t) {
  std::vector<ProductShape> shapes = {t.cycle<ProductShape>({{1, 1, 1},
                                                             {0, 7, 9},
                                                             {256, 16, 16},
                                                             {700, 7, 33},
                                                             {512, 1, 70},
                                                             {9, 400, 19},
                                                             {11, 13, 530},
                                                             {40, 130, 131},
                                                             {300, 50, 17}})};
  shapes.push_back({t.dice.between(1, 600), t.dice.between(1, 9), t.dice.between(1, 20)});
  shapes.push_back({t.dice.pick({100, 156, 256, 412}), 1, 35});
  std::vector<WeightGradient> sums;
  std::vector<int64_t> left_open;
  for (const auto& [rows, outputs, inputs] : shapes) {
    const int64_t before = t.dice.pick({0, 0, 100, 256, 356});
    int64_t& after = left_open.emplace_back(before);
    // A carried buffer holds values if it is read, and poison if it is only written.
    const auto carry = [&, n = outputs, k = inputs](bool read, bool written) {
      if (read) return t.input(n, k);
      return written ? t.poisoned(n, k) : Tensor();
    };
    WeightGradient sum{outputs == 1 ? Tensor() : t.input(rows, outputs), t.input(rows, inputs),
                       chains_over(t, rows, after), t.input(outputs, inputs)};
    if (rows == 0 && before > 0) {
      sum.chains = {{{0, 0}, before % kChainLength != 0, false, before >= kChainLength, true}};
      after = 0;
    }
    sum.partial = carry(before >= kChainLength, after >= kChainLength);
    sum.chain = carry(before % kChainLength != 0, after % kChainLength != 0);
    if (t.device.uses_tensor_cores() && sum.dy && !sum.chains.empty() && sum.chains[0].resumes) {
      sum.chains[0].waiting = static_cast<int32_t>(t.dice.between(0, kMmaDepth - 1));
      sum.waiting_dy = t.input(kMmaDepth, outputs);
      sum.waiting_x = t.input(kMmaDepth, inputs);
    }
    sums.push_back(sum);
  }
  t.device.weight_gradient(sums);
  for (size_t i = 0; i < sums.size(); ++i) {
    t.keep("total", sums[i].total);
    if (left_open[i] >= kChainLength) t.keep("partial", sums[i].partial);
    if (left_open[i] % kChainLength != 0) t.keep("chain", sums[i].chain);
  }
}

void leaves(Trial& t) {
  std::vector<Tensor> tensors;
  for (const int64_t size : kModelSizes) {
    tensors.push_back(t.input(t.variant + 1, size, t.dice.pick({1.0, 1e-21})));
  }
  t.keep("squares", t.device.leaf_squares(tensors));
  for (const Digest& digest : t.device.leaf_digests(tensors)) {
    const std::string hex = digest.hex();
    t.keep("digest", std::vector<double>(hex.begin(), hex.end()));
  }
}

void adamw(Trial& t) {
  const std::vector<AdamTensors> tensors = adam_tensors(t);
  t.keep("changes", t.device.try_adamw(kAdamStep, tensors));
  t.device.adamw(kAdamStep, tensors);
  for (const AdamTensors& one : tensors) {
    t.keep("weight", one.weight);
    t.keep("gradient", one.gradient);
    t.keep("first moment", one.first_moment);
    t.keep("second moment", one.second_moment);
  }
}

void adamw_overflowing(Trial& t) {
  const std::vector<AdamTensors> tensors = adam_tensors(t);
  const std::vector<float> bad = {t.cycle({1e30F, INFINITY, kPoison})};
  for (const AdamTensors& one : tensors) {
    const int64_t last = one.gradient.size() - 1;
    t.device.upload(bad, one.gradient.elements({last, last + 1}));
  }
  t.keep("changes", t.device.try_adamw(kAdamStep, tensors));
}

}  // namespace zerodrift::test::ops
