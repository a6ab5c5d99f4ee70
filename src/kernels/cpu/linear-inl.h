// Packed weights, and the products that read them.

// A packed matrix is a row of panels. A panel holds kTileCols outputs as [inputs][outputs], so a
// tile reads it front to back; the last one is narrower, and padded to whole vectors.
template <class B>
struct Panels {
  const Packed& matrix;

  // The panel that begins at `output`, from row `input` on.
  HWY_INLINE View<B> at(int64_t output, int64_t input) const {
    const int64_t width = std::min(kTileCols, round_up(matrix.outputs - output, kLanes));
    auto* data = reinterpret_cast<std::remove_const_t<B>*>(matrix.buffer.get());
    return {data + output * matrix.inputs + input * width, width};
  }
};

// Calls body(B{}) with the matrix's element type.
template <class Body>
HWY_INLINE void with_weight_element(const Packed& matrix, const Body& body) {
  if (matrix.format == WeightFormat::kFloat32) {
    body(float{});
  } else {
    body(uint16_t{});
  }
}

// The bytes of the panel that begins at `output`, for one chain's inputs.
std::span<const std::byte> panel_bytes(const Packed& matrix, int64_t output, Range inputs) {
  std::span<const std::byte> bytes;
  with_weight_element(matrix, [&]<class B>(B) {
    const View<const B> panel = Panels<const B>{matrix}.at(output, inputs.begin);
    bytes = std::as_bytes(std::span(panel.data, panel.stride * inputs.size()));
  });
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

void forward_widened(const Product& p, const OutputBlock& block, const Upcoming& next,
                     Precision precision, Scratch& scratch) {
  float* wide = scratch.floats(kChainLength * kBlockColumns);
  const Panels<const uint16_t> narrow{*p.weight};
  const auto panel = [&](int64_t c) {
    return View<const float>{wide + (c - block.cols.begin) * kChainLength, narrow.at(c, 0).stride};
  };
  forward_block<float>(p, block, next, precision, Arithmetic::kPortable, [&](Range inputs) {
    for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
      const View<const uint16_t> from = narrow.at(c, inputs.begin);
      float* to = wide + (c - block.cols.begin) * kChainLength;
      for (int64_t i = 0; i < from.stride * inputs.size(); i += kLanes)
        store(load(from.data + i), to + i);
    }
    return panel;
  });
}

// The sum runs over outputs, so each chain's weights are first turned round in scratch.
template <class B>
void backward_block(const Product& p, const OutputBlock& block, bool onto, Arithmetic arithmetic,
                    Scratch& scratch) {
  const Packed& weight = *p.weight;
  float* turned = scratch.floats(kChainLength * kBlockColumns);
  const auto panel = [&](int64_t c) { return turned + (c - block.cols.begin) * kChainLength; };
  const View<float> x = view(p.x).at(block.rows.begin, 0);
  for (int64_t chain = 0; chain * kChainLength < weight.outputs; ++chain) {
    const Range outputs = piece(chain, kChainLength, weight.outputs);
    for (int64_t n = outputs.begin; n < outputs.end; n += kTileCols) {
      for (int64_t c = block.cols.begin; c < block.cols.end; c += kTileCols) {
        transpose(Panels<const B>{weight}.at(n, c), std::min(kTileCols, block.cols.end - c),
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

int64_t CpuDevice::packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const {
  return round_up(outputs, kLanes) * inputs * (format == WeightFormat::kFloat32 ? 4 : 2);
}

void CpuDevice::pack(std::span<const Packing> packings) {
  std::vector<ProductSize> sizes;
  for (const Packing& packing : packings) {
    sizes.push_back({1, packing.target.outputs, packing.target.inputs});
  }
  for_blocks(sizes, 1, 1, [&](const OutputBlock& block, const OutputBlock*, Scratch&) {
    const Packing& packing = packings[block.product];
    with_weight_element(packing.target, [&]<class B>(B) {
      for (int64_t n = block.cols.begin; n < block.cols.end; n += kTileCols) {
        transpose(view(packing.source).at(n, 0), std::min(kTileCols, block.cols.end - n),
                  packing.target.inputs, Panels<B>{packing.target}.at(n, 0));
      }
    });
  });
}

void CpuDevice::lookup(const Packed& table, Indices rows, const Tensor& out) {
  with_weight_element(table, [&]<class B>(B) {
    for_rows(out.rows(), 16 * table.inputs, [&](int64_t r) {
      const int64_t lane = rows[r] % kTileCols;
      const View<const B> panel = Panels<const B>{table}.at(rows[r] - lane, 0);
      for (int64_t k = 0; k < table.inputs; ++k) {
        out.row(r)[k] = scalar::widen(panel.row(k)[lane]);
      }
    });
  });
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
               if (p.weight->format == WeightFormat::kBfloat16 &&
                   block.rows.size() > kWideningRows && !uses_tensor_cores()) {
                 return forward_widened(p, block, upcoming, precision, scratch);
               }
               with_weight_element(*p.weight, [&]<class B>(B) {
                 forward_block<B>(p, block, upcoming, precision, arithmetic(p.weight->format),
                                  [&](Range inputs) {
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
