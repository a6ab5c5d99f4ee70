// The edges of BF16 dot products, which flush denormals and so must give way to FMAs.
#include <deque>

#include "kernels/op_cases.h"
#include "ops/attention.h"

namespace zerodrift::test::ops {
namespace {

// A BF16 value's last place.
constexpr float kUlp = 0x1p-7F;

// Rows of zeros, each with these two values from `column` on.
std::vector<float> rows_with(int64_t rows, int64_t cols, int64_t column, float first,
                             float second) {
  std::vector<float> values(rows * cols);
  for (int64_t r = 0; r < rows; ++r) {
    values[r * cols + column] = first;
    values[r * cols + column + 1] = second;
  }
  return values;
}

// A row of the one times a row of the other is left * right * kUlp^2, the least that a sum of
// such products can be. With both factors 2^-56, that is the least normal number.
std::vector<float> left_rows(int64_t rows, int64_t cols, int64_t column, float left) {
  return rows_with(rows, cols, column, left * (1 + kUlp), left * (1 + 2 * kUlp));
}
std::vector<float> right_rows(int64_t rows, int64_t cols, int64_t column, float right) {
  return rows_with(rows, cols, column, right * (1 + kUlp), -right);
}

Packed bfloat16_weight(Trial& t, const std::vector<float>& values, int64_t inputs) {
  const int64_t outputs = std::ssize(values) / inputs;
  const Packed weight = t.device.empty_packed(outputs, inputs, WeightFormat::kBfloat16);
  t.device.pack_rows(values, weight, {0, outputs});
  return weight;
}

}  // namespace

// Products of one call that read the same rows, more of them than are narrowed at once. One value
// anywhere may be unfit for a dot product.
void shared_inputs(Trial& t) {
  const auto [rows, inputs] =
      t.cycle<std::pair<int64_t, int64_t>>({{190, 2312}, {400, 40}, {8, 600}});
  std::vector<float> values = t.values(rows * inputs);
  if (t.variant % 2 != 0) values[t.dice.between(0, rows * inputs - 1)] = 0x1.0001p0F;
  const std::array xs = {t.tensor(values, inputs), t.input(rows, inputs)};
  std::deque<Packed> weights;
  std::vector<Product> products;
  for (const int64_t outputs : {rows < 100 ? 300 : 5, 3, 2}) {
    weights.push_back(bfloat16_weight(t, t.values(outputs * inputs), inputs));
    products.push_back({xs[outputs == 3 ? 1 : 0], &weights.back(), t.poisoned(rows, outputs),
                        t.input(1, outputs)});
  }
  weights.push_back(t.quantized(66, inputs, {Codebook::kNf4, 8}, WeightFormat::kBfloat16));
  products.push_back({xs[0], &weights.back(), t.poisoned(rows, 66)});
  t.device.linear(products, Precision::kFloat32);
  for (const Product& product : products) t.keep("y", product.y);
}

// Rows of zeros that end in two edge values: denormal, huge, not finite, or with a sum of 0.
void edge_terms(Trial& t) {
  struct Terms {
    std::pair<float, float> left, right;
  };
  constexpr float kBelowBound = 0x1.FEp55F;
  const auto [left, right] = t.cycle<Terms>({{{0x1p-130F, 0x1p-131F}, {0x1p20F, 1}},
                                             {{0x1p20F, 1}, {0x1p-130F, 0x1p-131F}},
                                             {{kBelowBound, kBelowBound}, {kBelowBound, 1}},
                                             {{0x1p64F, 0x1p64F}, {0x1p64F, -0x1p64F}},
                                             {{INFINITY, 1}, {1, -INFINITY}},
                                             {{1, 1}, {1, NAN}},
                                             {{3, 5}, {-5, 3}},
                                             {{-0.0F, 1}, {1, -0.0F}},
                                             {{-0x1p-100F, -0.0F}, {0x1p-100F, 1}}});
  const int64_t rows = t.dice.pick({1, 7});
  const int64_t inputs = t.cycle({2, 3, 258, 259});  // the odd lengths are padded
  const int64_t column = inputs - 2;
  const Packed weight =
      bfloat16_weight(t, rows_with(70, inputs, column, right.first, right.second), inputs);
  const Product product{t.tensor(rows_with(rows, inputs, column, left.first, left.second), inputs),
                        &weight, t.poisoned(rows, 70)};
  t.device.linear({&product, 1}, Precision::kFloat32);
  t.keep("y", product.y);
}

// Sums that are just normal or just denormal, because of either operand or of a scale.
void denormal_sums(Trial& t) {
  constexpr int64_t kInputs = 320;
  constexpr int64_t kOutputs = 130;
  const auto [left, right] = t.cycle<std::pair<float, float>>({{0x1p-56F, 0x1p-56F},
                                                               {0x1p-57F, 0x1p-56F},
                                                               {0x1p-56F, 0x1p-57F},
                                                               {0x1p-100F, 0x1p-20F},
                                                               {0x1p-20F, 0x1p-100F}});
  const int64_t rows = t.variant % 2 == 0 ? 1 : 7;
  const int64_t column = t.dice.between(0, kInputs - 2);
  const Tensor x = t.tensor(left_rows(rows, kInputs, column, left), kInputs);

  // Only one panel has small weights.
  std::vector<float> values = right_rows(kOutputs, kInputs, column, 1);
  std::ranges::copy(right_rows(1, kInputs, column, right),
                    &values[t.dice.pick({3, 70, 129}) * kInputs]);
  const Packed plain = bfloat16_weight(t, values, kInputs);

  // Code 1 is 2^-9, the least FP8 level. Neighbouring groups have their own scales.
  const Coding coding{Codebook::kE4m3, 8};
  QuantizedValues small{coding, std::vector<uint8_t>(kOutputs * kInputs),
                        right_rows(kOutputs, kInputs / 8, 0, right * 0x1p9F)};
  for (int64_t r = 0; r < kOutputs; ++r)
    small.codes[r * kInputs + 7] = small.codes[r * kInputs + 8] = 1;
  const Packed quantized =
      t.device.empty_packed(kOutputs, kInputs, WeightFormat::kBfloat16, coding);
  t.device.pack_rows(small, quantized, {0, kOutputs});

  const std::array products = {Product{x, &plain, t.poisoned(rows, kOutputs)},
                               Product{t.tensor(left_rows(rows, kInputs, 7, left), kInputs),
                                       &quantized, t.poisoned(rows, kOutputs)}};
  t.device.linear(products, Precision::kFloat32);
  for (const Product& product : products) t.keep("y", product.y);
}

// The same for attention, whose greatest score shows in its statistics.
void denormal_scores(Trial& t) {
  constexpr int64_t kRows = 9;
  constexpr HeadShape kShape{1, 1, 6};
  const auto [left, right] = t.cycle<std::pair<float, float>>(
      {{0x1p-56F, 0x1p-56F}, {0x1p-57F, 0x1p-56F}, {0x1p-56F, 0x1p-57F}});
  const int32_t page = 0;
  PagedRows rows;
  rows.append({0, kRows}, &page);
  const KvCache cache{t.device.cast(t.poisoned(1, kShape.page_elements()), DType::kBfloat16),
                      kShape};
  t.device.store_kv(t.tensor(right_rows(kRows, 6, 3, right), 6), t.input(kRows, 6), rows.slots,
                    cache);
  const Attention attention{.q = t.tensor(left_rows(kRows, 6, 3, left), 6),
                            .cache = cache,
                            .tiles = rows.tiles,
                            .y = t.poisoned(kRows, 6),
                            .softmax = t.poisoned(kRows, 2)};
  t.device.attend(attention, Precision::kFloat32);
  t.keep("softmax", attention.softmax);
}

}  // namespace zerodrift::test::ops
