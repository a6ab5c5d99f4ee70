// Products with packed weights.

// The bytes of the panel that begins at `output`, for one chain's inputs.
std::span<const std::byte> panel_bytes(const Packed& matrix, int64_t output, Range inputs) {
  const int64_t per_word = Panels<const float>::per_word(matrix);
  const View<const float> panel = Panels<const float>(matrix).at(output, inputs.begin / per_word);
  return std::as_bytes(std::span(panel.data, panel.stride * ceil_div(inputs.size(), per_word)));
}

// The weights that a thread will need after those it is working on.
struct Upcoming {
  const Packed* matrix = nullptr;
  Range outputs;
  Range inputs;
};

// A panel's weights for some inputs, in FP32. Those of another form are written to `to`.
View<const float> widen_panel(const Packed& matrix, int64_t output, Range inputs, float* to) {
  if (matrix.coding) return dequantize_panel(matrix, output, inputs, to);
  if (matrix.format == WeightFormat::kFloat32)
    return Panels<const float>(matrix).at(output, inputs.begin);
  const View<const WeightPair> from = Panels<const WeightPair>(matrix).at(output, inputs.begin / 2);
  for (int64_t word = 0; 2 * word < inputs.size(); ++word) {
    for (int64_t c = 0; c < from.stride; c += kLanes) {
      store(load(from.row(word) + c, false), to + 2 * word * from.stride + c);
      store(load(from.row(word) + c, true), to + (2 * word + 1) * from.stride + c);
    }
  }
  return {to, from.stride};
}

// A chain at a time, whose weights stay in the L2 cache for all the strips.
void forward_widened(const Product& p, const OutputBlock& block, const Upcoming& next_block,
                     Precision precision, Arithmetic arithmetic, Scratch& scratch) {
  const Packed& weight = *p.weight;
  float* wide = scratch.floats(kChainLength * kBlockColumns);
  std::array<View<const float>, kBlockColumns / kTileCols> panels;
  const int64_t strips = ceil_div(block.rows.size(), kTileRows);
  const View<float> y = view(p.y).at(block.rows.begin, 0);
  for (int64_t chain = 0; chain * kChainLength < weight.inputs; ++chain) {
    const Range inputs = piece(chain, kChainLength, weight.inputs);
    const bool last = inputs.end == weight.inputs;
    const Upcoming next =
        last ? next_block
             : Upcoming{&weight, block.cols, piece(chain + 1, kChainLength, weight.inputs)};
    for (int64_t c = 0; c < block.cols.size(); c += kTileCols) {
      panels[c / kTileCols] =
          widen_panel(weight, block.cols.begin + c, inputs, wide + c * kChainLength);
    }
    const Tile<float> product{.a = p.x.row(block.rows.begin) + inputs.begin,
                              .a_row = p.x.cols(),
                              .depth = inputs.size(),
                              .first = chain > 0 ? y : View<float>{},
                              .second = last ? View<float>{p.bias.data(), 0} : View<float>{},
                              .out = y,
                              .precision = last ? precision : Precision::kFloat32,
                              .arithmetic = arithmetic};
    multiply_panels(product, block.rows.size(), block.cols,
                    [&](Tile<float>& tile, int64_t strip, int64_t c) {
                      tile.b = panels[(c - block.cols.begin) / kTileCols];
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

// With few rows, as in decoding, the time goes on reading the weights. So this reads them in the
// order of memory, and fetches a fixed distance ahead, into the next block's at the end.
void forward_streamed(const Product& p, const OutputBlock& block, const Upcoming& next,
                      Precision precision) {
  constexpr int64_t kDistance = 8192;
  const Panels<const WeightPair> panels(*p.weight);
  const std::span<const std::byte> own = panels.bytes(block.cols);
  const std::byte* then = next.matrix != nullptr
                              ? Panels<const float>(*next.matrix).bytes(next.outputs).data()
                              : nullptr;
  const int64_t strips = ceil_div(block.rows.size(), kTileRows);
  const int64_t least_height = block.rows.size() / strips;
  const int64_t taller = block.rows.size() % strips;
  Tile<WeightPair> tile{.a_row = p.x.cols(), .first = view(p.y), .out = view(p.y)};
  int64_t read = 0;
  for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
    // The strips share the fetching.
    tile.ahead_step = panels.at(c, 0).stride * int64_t{sizeof(WeightPair)} / strips;
    for (int64_t first = 0; first < p.x.cols(); first += kChainLength) {
      tile.b = panels.at(c, first / 2);
      tile.depth = std::min(kChainLength, p.x.cols() - first);
      const bool last = first + tile.depth == p.x.cols();
      tile.second = last ? View<float>{p.bias.data(), 0}.at(0, c) : View<float>{};
      tile.precision = last ? precision : Precision::kFloat32;
      const int64_t beyond = read + kDistance - std::ssize(own);
      tile.ahead = beyond >= 0 && then != nullptr ? then + beyond : own.data() + read + kDistance;
      for (int64_t strip = 0, r = block.rows.begin; strip < strips; ++strip) {
        const int64_t height = least_height + (strip < taller ? 1 : 0);
        tile.a = p.x.row(r) + first;
        tile.out.data = p.y.row(r) + c;
        tile.first.data = first > 0 ? tile.out.data : nullptr;
        run_tile(tile, height, std::min(kTileCols, block.cols.end - c));
        tile.ahead += tile.depth / 2 * tile.ahead_step;
        r += height;
      }
      read += ceil_div(tile.depth, 2) * tile.b.stride * int64_t{sizeof(WeightPair)};
    }
  }
}

// A few rows take one panel at a time, which reads the codes in order and keeps what is widened in
// the L1 cache.
void forward_quantized(const Product& p, const OutputBlock& block, Precision precision,
                       Scratch& scratch) {
  for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
    const Range cols = Range{c, c + kTileCols}.within(block.cols);
    if (block.rows.size() == 1 && cols.size() == kTileCols) {
      quantized_row_product(p, block.rows.begin, c, precision);
    } else {
      forward_widened(p, {block.product, block.rows, cols}, {}, precision, Arithmetic::kPortable,
                      scratch);
    }
  }
}

// The sum runs over outputs, so each chain's weights are first turned round in scratch.
void backward_block(const Product& p, const OutputBlock& block, bool onto, Arithmetic arithmetic,
                    Scratch& scratch) {
  const Packed& weight = *p.weight;
  float* turned = scratch.floats((kChainLength + kTileCols) * kBlockColumns);
  float* widened = turned + kChainLength * kBlockColumns;
  const auto panel = [&](int64_t c) { return turned + (c - block.cols.begin) * kChainLength; };
  const View<float> x = view(p.x).at(block.rows.begin, 0);
  for (int64_t chain = 0; chain * kChainLength < weight.outputs; ++chain) {
    const Range outputs = piece(chain, kChainLength, weight.outputs);
    for (int64_t n = outputs.begin; n < outputs.end; n += kTileCols) {
      const View<const float> wide = widen_panel(weight, n, block.cols, widened);
      for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
        transpose(wide.at(c - block.cols.begin, 0), std::min(kTileCols, block.cols.end - c),
                  std::min(kTileCols, outputs.end - n),
                  View<float>{panel(c) + (n - outputs.begin) * kTileCols, kTileCols});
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
               const bool thin = block.rows.size() <= kThinRows && rule == Arithmetic::kPortable;
               if (thin && p.weight->coding) {
                 forward_quantized(p, block, precision, scratch);
               } else if (thin && p.weight->format == WeightFormat::kBfloat16) {
                 forward_streamed(p, block, upcoming, precision);
               } else {
                 forward_widened(p, block, upcoming, precision, rule, scratch);
               }
             });
}

void CpuDevice::linear_backward(std::span<const Product> products, bool onto) {
  std::vector<ProductSize> sizes;
  for (const Product& p : products) sizes.push_back({p.x.rows(), p.x.cols(), p.y.cols()});
  for_blocks(sizes, 768, kTileRows,
             [&](const OutputBlock& block, const OutputBlock*, Scratch& scratch) {
               const Product& p = products[block.product];
               backward_block(p, block, onto, arithmetic(p.weight->format), scratch);
             });
}
