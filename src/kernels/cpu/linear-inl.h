// Products with packed weights.

// The bytes of the panel that begins at `output`, for one chain's inputs.
std::span<const std::byte> panel_bytes(const Packed& matrix, int64_t output, Range inputs) {
  const int64_t per_word = Panels<const float>::per_word(matrix);
  const View<const float> panel = Panels<const float>(matrix).at(output, inputs.begin / per_word);
  return std::as_bytes(std::span(panel.data, panel.stride * ceil_div(inputs.size(), per_word)));
}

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
                              .base = p.adds ? y : View<float>{},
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
  int64_t max_rows = 384;
  const auto tries_dots = [&](const Product& p) {
    return allows_dots(p.weight->format) && looks_rounded(p.x);
  };
  for (const Product& p : products) {
    ZD_CHECK(!p.adds || (adds_products() && p.x.cols() <= kChainLength));
    sizes.push_back({p.x.rows(), p.y.cols(), p.x.cols(), p.x.data()});
    // Wide inputs get shorter blocks, so that more of each row fits in NarrowedRows.
    if (tries_dots(p) && max_rows * p.x.cols() > NarrowedRows::kCapacity) max_rows = 192;
  }
  const BlockPlan plan(sizes, {max_rows, kTileRows, kTileCols, pool_.threads()});
  pool_.run(plan.tasks(), [&](int64_t task, int thread) {
    Scratch& scratch = scratch_[thread];
    NarrowedRows narrowed(scratch);
    for (const OutputBlock& block : plan.task(task)) {
      Upcoming upcoming;
      if (const OutputBlock* next = plan.after(block)) {
        const Packed* weight = products[next->product].weight;
        upcoming = {weight, next->cols, piece(0, kChainLength, weight->inputs)};
      }
      const Product& p = products[block.product];
      const Arithmetic rule = arithmetic(p.weight->format);
      const bool compact = p.weight->coding || p.weight->format == WeightFormat::kBfloat16;
      const bool thin = block.rows.size() <= kThinRows && rule == Arithmetic::kPortable;
      const bool by_dots = tries_dots(p);
      if (by_dots || (thin && compact)) {
        StreamedProduct(p, block, upcoming, precision, scratch).run(by_dots ? &narrowed : nullptr);
      } else {
        forward_widened(p, block, upcoming, precision, rule, scratch);
      }
    }
  });
}

void CpuDevice::linear_backward(std::span<const Product> products, bool onto) {
  std::vector<ProductSize> sizes;
  for (const Product& p : products)
    sizes.push_back({p.x.rows(), p.x.cols(), p.y.cols(), p.y.data()});
  for_blocks(sizes, 768, kTileRows,
             [&](const OutputBlock& block, const OutputBlock*, Scratch& scratch) {
               const Product& p = products[block.product];
               backward_block(p, block, onto, arithmetic(p.weight->format), scratch);
             });
}
