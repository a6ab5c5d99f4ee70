// Weight gradients. The sum runs over token rows, last first, so both operands are copied into
// that order a chain at a time.

constexpr int64_t kOuterRows = 384;  // of a block, whose partial then stays in the L2 cache
constexpr int64_t kStripRows = 48;   // whole tiles, and whole cache lines of dy
constexpr int64_t kRowsAhead = 16;

// to[k] = from[rows.end - 1 - k][cols], padded with zeros to whole vectors.
HWY_INLINE void copy_reversed(const Tensor& from, Range rows, Range cols, View<float> to) {
  for (int64_t k = 0; k < rows.size(); ++k) {
    const float* row = from.row(rows.end - 1 - k) + cols.begin;
    // No hardware prefetcher follows short rows backwards.
    if (k + kRowsAhead < rows.size())
      prefetch_rows({row - kRowsAhead * from.cols(), 0}, 1, cols.size());
    for_vectors({0, cols.size()},
                [&](int64_t c, int64_t n) { store(load(row + c, n), to.row(k) + c); });
  }
}

void outer_block(const OuterSum& sum, const OutputBlock& block, Scratch& scratch) {
  float* panels =
      scratch.floats(kChainLength * (kBlockColumns + kStripRows) + kOuterRows * kBlockColumns);
  float* strip = panels + kChainLength * kBlockColumns;
  const auto corner = [&](const Tensor& tensor) {
    return view(tensor).at(block.rows.begin, block.cols.begin);
  };
  const View<float> partial = sum.partial
                                  ? corner(sum.partial)
                                  : View<float>{strip + kChainLength * kStripRows, kBlockColumns};
  const int64_t width = block.cols.size();
  if (!sum.dy) std::fill_n(strip, kChainLength * kStripRows, 1.0F);

  for (const Chain& chain : sum.chains) {
    for (int64_t c = 0; c < width; c += kTileCols) {
      copy_reversed(sum.x, chain.rows,
                    piece(c / kTileCols, kTileCols, width).shifted(block.cols.begin),
                    {panels + c * kChainLength, kTileCols});
    }
    Tile<float> product{.a_step = kStripRows, .depth = chain.rows.size()};
    if (chain.resumes) product.resume = corner(sum.chain);
    if (chain.suspends) {
      product.out = corner(sum.chain);
    } else {
      if (chain.follows) product.first = partial;
      if (chain.closes_group) product.second = corner(sum.total);
      product.out = chain.closes_group ? product.second : partial;
    }
    for (int64_t r = 0; r < block.rows.size(); r += kStripRows) {
      const Range outputs = piece(r / kStripRows, kStripRows, block.rows.size());
      if (sum.dy) {
        copy_reversed(sum.dy, chain.rows, outputs.shifted(block.rows.begin), {strip, kStripRows});
      }
      Tile<float> part = product.at(r, 0);
      part.a = strip;
      part.a_row = 1;
      multiply_panels(part, outputs.size(), {0, width}, [&](Tile<float>& tile, int64_t, int64_t c) {
        tile.b = {panels + c * kChainLength, kTileCols};
      });
    }
  }
}

void CpuDevice::outer_sum(std::span<const OuterSum> sums) {
  std::vector<ProductSize> sizes;
  for (const OuterSum& sum : sums) {
    int64_t depth = 0;
    for (const Chain& chain : sum.chains) depth += chain.rows.size();
    sizes.push_back({sum.total.rows(), sum.total.cols(), depth});
  }
  for_blocks(sizes, kOuterRows, kStripRows,
             [&](const OutputBlock& block, const OutputBlock*, Scratch& scratch) {
               outer_block(sums[block.product], block, scratch);
             });
}
