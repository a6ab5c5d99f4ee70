// Products with packed weights.

// The bytes of the panel that begins at `output`, for one chain's inputs.
std::span<const std::byte> panel_bytes(const Packed& matrix, int64_t output, Range inputs) {
  std::span<const std::byte> bytes;
  const auto find = [&]<class B>(B, int64_t per_element) {
    const View<const B> panel =
        Panels<const B>(matrix.buffer, matrix.outputs, matrix.inputs / per_element)
            .at(output, inputs.begin / per_element);
    bytes = std::as_bytes(std::span(panel.data, panel.stride * inputs.size() / per_element));
  };
  if (matrix.coding) {
    find(float{}, matrix.coding.per_word());
  } else {
    with_weight_element(matrix, [&](auto element) { find(element, 1); });
  }
  return bytes;
}

// The weights that a thread will need after those it is working on.
struct Upcoming {
  const Packed* matrix = nullptr;
  Range outputs;
  Range inputs;
};

// With more rows than this, BF16 weights are widened once instead of by every strip.
constexpr int64_t kWideningRows = 48;

// panels(inputs) readies one chain's weights, and returns a function from an output to its panel.
template <class B, class MakePanels>
void forward_block(const Product& p, const OutputBlock& block, const Upcoming& next_block,
                   Precision precision, Arithmetic arithmetic, const MakePanels& panels) {
  const Packed& weight = *p.weight;
  const int64_t strips = ceil_div(block.rows.size(), kTileRows);
  const View<float> y = view(p.y).at(block.rows.begin, 0);
  for (int64_t chain = 0; chain * kChainLength < weight.inputs; ++chain) {
    const Range inputs = piece(chain, kChainLength, weight.inputs);
    const bool last = inputs.end == weight.inputs;
    const Upcoming next =
        last ? next_block
             : Upcoming{&weight, block.cols, piece(chain + 1, kChainLength, weight.inputs)};
    const auto panel = panels(inputs);
    const Tile<B> product{.a = p.x.row(block.rows.begin) + inputs.begin,
                          .a_row = p.x.cols(),
                          .depth = inputs.size(),
                          .first = chain > 0 ? y : View<float>{},
                          .second = last ? View<float>{p.bias.data(), 0} : View<float>{},
                          .out = y,
                          .precision = last ? precision : Precision::kFloat32,
                          .arithmetic = arithmetic};
    multiply_panels(product, block.rows.size(), block.cols,
                    [&](Tile<B>& tile, int64_t strip, int64_t c) {
                      tile.b = panel(c);
                      // The strips of one panel share the fetching of its successor.
                      const int64_t successor = next.outputs.begin + c - block.cols.begin;
                      if (strips > 1 && successor < next.outputs.end) {
                        const auto bytes = panel_bytes(*next.matrix, successor, next.inputs);
                        const int64_t share = std::ssize(bytes) / strips;
                        tile.ahead = bytes.data() + strip * share;
                        tile.ahead_step = std::min<int64_t>(64, ceil_div(share, tile.depth));
                      }
                    });
  }
}

// A panel's weights for some inputs, written to `to` as FP32.
View<const float> widen_panel(const Packed& matrix, int64_t output, Range inputs, float* to) {
  if (matrix.coding) return dequantize_panel(matrix, output, inputs, to);
  const View<const uint16_t> from = Panels<const uint16_t>{matrix}.at(output, inputs.begin);
  for (int64_t i = 0; i < from.stride * inputs.size(); i += kLanes)
    store(load(from.data + i), to + i);
  return {to, from.stride};
}

void forward_widened(const Product& p, const OutputBlock& block, const Upcoming& next,
                     Precision precision, Arithmetic arithmetic, Scratch& scratch) {
  float* wide = scratch.floats(kChainLength * kBlockColumns);
  std::array<View<const float>, kBlockColumns / kTileCols> panels;
  forward_block<float>(p, block, next, precision, arithmetic, [&](Range inputs) {
    for (int64_t c = 0; c < block.cols.size(); c += kTileCols) {
      panels[c / kTileCols] =
          widen_panel(*p.weight, block.cols.begin + c, inputs, wide + c * kChainLength);
    }
    return [&](int64_t c) { return panels[(c - block.cols.begin) / kTileCols]; };
  });
}

// A few rows take one panel at a time, which reads the codes in order and keeps what is widened in
// the L1 cache.
void forward_quantized(const Product& p, const OutputBlock& block, const Upcoming& next,
                       Precision precision, Arithmetic arithmetic, Scratch& scratch) {
  if (block.rows.size() > kWideningRows || arithmetic != Arithmetic::kPortable) {
    return forward_widened(p, block, next, precision, arithmetic, scratch);
  }
  for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
    const Range cols = Range{c, c + kTileCols}.within(block.cols);
    if (block.rows.size() == 1 && cols.size() == kTileCols) {
      quantized_row_product(p, block.rows.begin, c, precision);
    } else {
      forward_widened(p, {block.product, block.rows, cols}, {}, precision, arithmetic, scratch);
    }
  }
}

// The sum runs over outputs, so each chain's weights are first turned round in scratch.
template <class B>
void backward_block(const Product& p, const OutputBlock& block, bool onto, Arithmetic arithmetic,
                    Scratch& scratch) {
  const Packed& weight = *p.weight;
  float* turned = scratch.floats(kChainLength * kBlockColumns + kTileCols * kTileCols);
  float* widened = turned + kChainLength * kBlockColumns;
  const auto panel = [&](int64_t c) { return turned + (c - block.cols.begin) * kChainLength; };
  const View<float> x = view(p.x).at(block.rows.begin, 0);
  for (int64_t chain = 0; chain * kChainLength < weight.outputs; ++chain) {
    const Range outputs = piece(chain, kChainLength, weight.outputs);
    for (int64_t n = outputs.begin; n < outputs.end; n += kTileCols) {
      for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
        const Range inputs = Range{c, c + kTileCols}.within(block.cols);
        const auto turn = [&](auto square) {
          transpose(square, inputs.size(), std::min(kTileCols, outputs.end - n),
                    View<float>{panel(c) + (n - outputs.begin) * kTileCols, kTileCols});
        };
        weight.coding ? turn(dequantize_panel(weight, n, inputs, widened))
                      : turn(Panels<const B>{weight}.at(n, c));
      }
    }
    const Tile<float> product{.a = p.y.row(block.rows.begin) + outputs.begin,
                              .a_row = p.y.cols(),
                              .depth = outputs.size(),
                              .first = chain > 0 || onto ? x : View<float>{},
                              .out = x,
                              .arithmetic = arithmetic};
    multiply_panels(product, block.rows.size(), block.cols,
                    [&](Tile<float>& tile, int64_t, int64_t c) { tile.b = {panel(c), kTileCols}; });
  }
}

void CpuDevice::linear(std::span<const Product> products, Precision precision) {
  std::vector<ProductSize> sizes;
  for (const Product& p : products) sizes.push_back({p.x.rows(), p.y.cols(), p.x.cols()});
  for_blocks(sizes, 384, kTileRows,
             [&](const OutputBlock& block, const OutputBlock* next, Scratch& scratch) {
               Upcoming upcoming;
               if (next != nullptr) {
                 const Packed* weight = products[next->product].weight;
                 upcoming = {weight, next->cols, piece(0, kChainLength, weight->inputs)};
               }
               const Product& p = products[block.product];
               const Arithmetic rule = arithmetic(p.weight->format);
               if (p.weight->coding)
                 return forward_quantized(p, block, upcoming, precision, rule, scratch);
               if (p.weight->format == WeightFormat::kBfloat16 &&
                   block.rows.size() > kWideningRows && !uses_tensor_cores()) {
                 return forward_widened(p, block, upcoming, precision, rule, scratch);
               }
               with_weight_element(*p.weight, [&]<class B>(B) {
                 forward_block<B>(p, block, upcoming, precision, rule, [&](Range inputs) {
                   return [&p, inputs](int64_t c) {
                     return Panels<const B>{*p.weight}.at(c, inputs.begin);
                   };
                 });
               });
             });
}

void CpuDevice::linear_backward(std::span<const Product> products, bool onto) {
  std::vector<ProductSize> sizes;
  for (const Product& p : products) sizes.push_back({p.x.rows(), p.x.cols(), p.y.cols()});
  for_blocks(sizes, 768, kTileRows,
             [&](const OutputBlock& block, const OutputBlock*, Scratch& scratch) {
               const Product& p = products[block.product];
               with_weight_element(*p.weight, [&]<class B>(B) {
                 backward_block<B>(p, block, onto, arithmetic(p.weight->format), scratch);
               });
             });
}
