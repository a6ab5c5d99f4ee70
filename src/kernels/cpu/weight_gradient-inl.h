// Weight gradients. The sum runs over token rows, last first, so both operands are copied into
// that order a chain at a time.

constexpr int64_t kOuterRows = 384;  // of a block, whose partial then stays in the L2 cache
constexpr int64_t kStripRows = 48;   // whole tiles, and whole cache lines of dy

// A chain's rows of some columns of an operand.
struct Patch {
  const Tensor* tensor = nullptr;
  Range rows;
  Range cols;

  // to[k] = the row that is k from the end, padded with zeros to whole vectors.
  HWY_INLINE void copy_reversed(View<float> to) const {
    for (int64_t k = 0; k < rows.size(); ++k) {
      const float* row = tensor->row(rows.end - 1 - k) + cols.begin;
      for_vectors({0, cols.size()},
                  [&](int64_t c, int64_t n) { store(load(row + c, n), to.row(k) + c); });
    }
  }

  // No hardware prefetcher follows short rows backwards. So each tile that runs before the copy
  // fetches one column of cache lines, and takes it off the patch. False if none is left.
  HWY_INLINE bool fetch_during(Tile<float>& tile) {
    if (cols.empty() || rows.empty() || !*tensor) return false;
    tile.ahead = reinterpret_cast<const std::byte*>(tensor->row(rows.end - 1) + cols.begin);
    tile.ahead_step = -tensor->cols() * int64_t{sizeof(float)};
    cols.begin += kLineFloats;
    return true;
  }
};

// The operands that one chain of a block begins with.
struct Opening {
  Patch dy;
  Patch x;
};

Opening opening(const WeightGradient& sum, const OutputBlock& block, size_t chain) {
  const Range rows = sum.chains[chain].rows;
  return {{&sum.dy, rows, piece(0, kStripRows, block.rows.size()).shifted(block.rows.begin)},
          {&sum.x, rows, block.cols}};
}

void outer_block(const WeightGradient& sum, const OutputBlock& block, const Opening& next_block,
                 Arithmetic arithmetic, Scratch& scratch) {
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

  for (size_t i = 0; i < sum.chains.size(); ++i) {
    const Chain& chain = sum.chains[i];
    const auto copy_terms = [&](const Tensor& waiting, const Patch& own, View<float> to) {
      Patch{&waiting, {kMmaDepth - chain.waiting, kMmaDepth}, own.cols}.copy_reversed(to);
      own.copy_reversed(to.at(chain.waiting, 0));
    };
    for (int64_t c = 0; c < width; c += kTileCols) {
      const Range cols = piece(c / kTileCols, kTileCols, width).shifted(block.cols.begin);
      copy_terms(sum.waiting_x, {&sum.x, chain.rows, cols}, {panels + c * kChainLength, kTileCols});
    }
    Tile<float> product{.a_step = kStripRows,
                        .depth = chain.terms(),
                        .arithmetic = sum.dy ? arithmetic : Arithmetic::kPortable};
    if (chain.resumes) product.resume = corner(sum.chain);
    if (chain.suspends) {
      product.out = corner(sum.chain);
    } else {
      if (chain.follows) product.first = partial;
      if (chain.closes_pack) product.second = corner(sum.total);
      product.out = chain.closes_pack ? product.second : partial;
    }
    const auto dy = [&](int64_t r) {
      return Patch{&sum.dy, chain.rows,
                   Range{r, r + kStripRows}.shifted(block.rows.begin).within(block.rows)};
    };
    for (int64_t r = 0; r < block.rows.size(); r += kStripRows) {
      if (sum.dy) copy_terms(sum.waiting_dy, dy(r), {strip, kStripRows});
      Opening next{dy(r + kStripRows)};
      if (next.dy.cols.empty())
        next = i + 1 < sum.chains.size() ? opening(sum, block, i + 1) : next_block;
      Tile<float> part = product.at(r, 0);
      part.a = strip;
      part.a_row = 1;
      multiply_panels(part, dy(r).cols.size(), {0, width},
                      [&](Tile<float>& tile, int64_t, int64_t c) {
                        tile.b = {panels + c * kChainLength, kTileCols};
                        if (!next.dy.fetch_during(tile)) next.x.fetch_during(tile);
                      });
    }
  }
}

void CpuDevice::weight_gradient(std::span<const WeightGradient> sums) {
  std::vector<ProductSize> sizes;
  for (const WeightGradient& sum : sums) {
    int64_t depth = 0;
    for (const Chain& chain : sum.chains) depth += chain.rows.size();
    sizes.push_back({sum.total.rows(), sum.total.cols(), depth});
  }
  for_blocks(sizes, kOuterRows, kStripRows,
             [&](const OutputBlock& block, const OutputBlock* next, Scratch& scratch) {
               const Opening upcoming =
                   next != nullptr ? opening(sums[next->product], *next, 0) : Opening();
               outer_block(sums[block.product], block, upcoming, arithmetic(), scratch);
             });
}
