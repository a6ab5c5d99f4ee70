#include "ops/linear.h"

#include <algorithm>
#include <numeric>

#include "ops/rowwise.h"

namespace zerodrift {
namespace {

void append_products(const Pass& pass, const Linear& linear, const Tensor& x, const Tensor& y,
                     std::vector<Product>& products) {
  for (const Segment& segment : *pass.segments) {
    if (segment.rows.empty()) continue;
    products.push_back({x.slice(segment.rows), &pass.weights[linear.weight + segment.expert].matrix,
                        y.slice(segment.rows),
                        linear.bias == kNoParameter
                            ? Tensor()
                            : pass.weights[linear.bias + segment.expert].vector});
  }
}

GroupedProduct grouped_product(const Pass& pass, const Linear& linear, const Tensor& x,
                               const Tensor& y) {
  GroupedProduct product{.x = x, .y = y};
  for (ParameterId e = 0; e + 1 < pass.expert_offsets.size(); ++e) {
    product.weights.push_back(&pass.weights[linear.weight + e].matrix);
    if (linear.bias != kNoParameter) product.biases.push_back(pass.weights[linear.bias + e].vector);
  }
  return product;
}

void multiply(const Pass& pass, const Tensor& x, std::span<const Linear> linears,
              std::span<const Var> outputs, Precision precision, bool adds) {
  if (pass.expert_offsets) {
    std::vector<GroupedProduct> products;
    for (size_t i = 0; i < linears.size(); ++i) {
      products.push_back(grouped_product(pass, linears[i], x, outputs[i].value));
      products.back().adds = adds;
    }
    return pass.device.grouped_linear(products, pass.expert_offsets, precision);
  }
  std::vector<Product> products;
  for (size_t i = 0; i < linears.size(); ++i) {
    append_products(pass, linears[i], x, outputs[i].value, products);
  }
  for (Product& product : products) product.adds = adds;
  pass.device.linear(products, precision);
}

void append_terms(const Pass& pass, const Linear& linear, const Tensor& x, const Tensor& dy,
                  std::vector<GradientTerm>& terms) {
  for (const Segment& segment : *pass.segments) {
    const Tensor rows = dy.slice(segment.rows);
    if (x)
      terms.push_back({linear.weight + segment.expert, rows, x.slice(segment.rows), segment.runs});
    if (linear.bias != kNoParameter) {
      terms.push_back({linear.bias + segment.expert, Tensor(), rows, segment.runs});
    }
  }
}

// `keep_gradients` leaves the outputs' gradients in their slots, for an earlier op that wrote the
// same outputs.
void record_backward(const Pass& pass, const Var& x, std::span<const Linear> linears,
                     std::span<const Var> outputs, bool keep_gradients) {
  if (pass.tape == nullptr) return;
  std::vector<GradientSlot> slots;
  for (const Var& output : outputs) slots.push_back(output.gradient);
  // Only a weight's gradient needs the input.
  const bool trained = std::any_of(linears.begin(), linears.end(), [&](const Linear& one) {
    return pass.gradients->trains(one.weight);
  });
  pass.tape->record([pass, slots, keep_gradients, rows = x.value.rows(), cols = x.value.cols(),
                     saved_x = trained ? pass.save_or_recompute(x) : nullptr, dx_slot = x.gradient,
                     linears = std::vector(linears.begin(), linears.end())] {
    const Tensor input = saved_x ? saved_x() : Tensor();
    Tensor dx = pass.device.empty(rows, cols);
    std::vector<GradientTerm> terms;
    for (size_t i = 0; i < linears.size(); ++i) {
      ZD_CHECK(slots[i] && *slots[i]);
      const Tensor dy = keep_gradients ? *slots[i] : Pass::take(slots[i]);
      std::vector<Product> backward;
      append_products(pass, linears[i], dx, dy, backward);
      pass.device.linear_backward(backward, i > 0);
      append_terms(pass, linears[i], input, dy, terms);
    }
    pass.gradients->accumulate(terms);
    pass.add_gradient(dx_slot, std::move(dx));
  });
}

}  // namespace

std::vector<Var> linear(const Pass& pass, const Var& x, std::span<const Linear> linears,
                        Precision precision) {
  std::vector<Var> outputs;
  for (const Linear& one : linears) {
    const int64_t width = pass.weights[one.weight].matrix.outputs;
    outputs.push_back(pass.track(pass.device.empty(x.value.rows(), width), precision));
  }
  multiply(pass, x.value, linears, outputs, precision, false);
  record_backward(pass, x, linears, outputs, false);
  return outputs;
}

void add_linear(const Pass& pass, const Var& x, std::span<const Linear> linears, std::span<Var> y) {
  if (pass.device.adds_products() && x.value.cols() <= kChainLength) {
    multiply(pass, x.value, linears, y, pass.precision, true);
    record_backward(pass, x, linears, y, true);
    return;
  }
  const std::vector<Var> changes = linear(pass, x, linears, pass.precision);
  for (size_t i = 0; i < y.size(); ++i) y[i] = add(pass, y[i], changes[i]);
}

Tensor embed(const Pass& pass, ParameterId table, Indices tokens) {
  const Packed& matrix = pass.weights[table].matrix;
  Tensor rows = pass.device.empty(std::ssize(tokens), matrix.inputs);
  pass.device.lookup(matrix, tokens, rows);
  return rows;
}

void embed_backward(Gradients& gradients, ParameterId table, int32_t pack, Indices tokens,
                    const Tensor& dy, int32_t skipped) {
  std::vector<int32_t> rows(tokens.size());
  std::iota(rows.rbegin(), rows.rend(), 0);
  std::stable_sort(rows.begin(), rows.end(),
                   [&](int32_t a, int32_t b) { return tokens[a] < tokens[b]; });
  RowLists lists;
  for (const int32_t row : rows) {
    if (tokens[row] == skipped) continue;
    if (lists.targets.empty() || lists.targets.back() != tokens[row]) {
      lists.targets.push_back(tokens[row]);
      lists.offsets.push_back(static_cast<int32_t>(lists.sources.size()));
    }
    lists.sources.push_back(row);
  }
  lists.offsets.push_back(static_cast<int32_t>(lists.sources.size()));
  gradients.accumulate_rows(table, pack, dy, lists);
}

}  // namespace zerodrift
