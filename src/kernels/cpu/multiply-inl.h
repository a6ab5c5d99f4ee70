// Products larger than a tile, in either kind of arithmetic.

// Any number of rows and columns.
template <class B>
void multiply(const Tile<B>& product, int64_t rows, int64_t cols) {
  if (product.arithmetic != Arithmetic::kPortable) return emulate_mma(product, rows, {0, cols});
  const std::byte* ahead = product.ahead;  // each tile fetches on from where the last one ended
  for (int64_t r = 0; r < rows; r += kTileRows) {
    for (int64_t c = 0; c < cols; c += kTileCols) {
      Tile<B> tile = product.at(r, c);
      tile.ahead = std::exchange(ahead, ahead + tile.depth * tile.ahead_step);
      run_tile(tile, std::min(kTileRows, rows - r), std::min(kTileCols, cols - c));
    }
  }
}

// Rows [0, rows) by columns `cols` of `product`, whose b is cut into panels of kTileCols columns:
// panel(tile, strip, c) points the tile at the one that begins at column c. A strip of a serves
// every panel while it is in the L1 cache. Strips are of even height, as a short one is slow.
template <class B, class Panel>
HWY_INLINE void multiply_panels(const Tile<B>& product, int64_t rows, Range cols,
                                const Panel& panel) {
  if (product.arithmetic != Arithmetic::kPortable) {
    return emulate_mma<B>(product, rows, cols, [&](int64_t c) {
      Tile<B> tile = product;
      panel(tile, 0, c - c % kTileCols);
      return tile.b.at(0, c % kTileCols);
    });
  }
  const int64_t strips = ceil_div(rows, kTileRows);
  for (int64_t strip = 0, r = 0; strip < strips; ++strip) {
    const int64_t height = rows / strips + (strip < rows % strips ? 1 : 0);
    if (product.a_step == 1 && strip + 1 < strips) {
      prefetch_rows<float>({product.a + (r + height) * product.a_row, product.a_row}, kTileRows,
                           product.depth);
    }
    for (int64_t c = cols.begin; c < cols.end; c += kTileCols) {
      Tile<B> tile = product.at(r, c);
      panel(tile, strip, c);
      run_tile(tile, height, std::min(kTileCols, cols.end - c));
    }
    r += height;
  }
}

// out[r] += the chain over k in terms(r) of a[r][k] * b[k]. Both ends of terms(r) rise with r.
// Terms outside a row's range may hold anything; on tensor cores, a b that another row takes must
// be finite.
template <class B, class Terms>
void add_masked_product(Tile<B> product, int64_t rows, int64_t cols, const Terms& terms) {
  const auto over = [](Tile<B> tile, Range range) {
    tile.a += range.begin * tile.a_step;
    tile.b = tile.b.at(range.begin, 0);
    tile.depth = range.size();
    return tile;
  };
  product.first = product.out;
  if (product.arithmetic != Arithmetic::kPortable) {
    return emulate_mma<B>(product, rows, {0, cols}, {}, std::cref(terms));
  }
  for (int64_t top = 0; top < rows; top += kTileRows) {
    const int64_t height = std::min(kTileRows, rows - top);
    const Range upper = terms(top);
    const Range lower = terms(top + height - 1);
    if (upper == lower) {
      if (!upper.empty()) multiply(over(product.at(top, 0), upper), height, cols);
      continue;
    }
    std::array<Range, kTileRows> ranges;
    for (int64_t r = 0; r < height; ++r) ranges[r] = terms(top + r);
    for (int64_t c = 0; c < cols; c += kTileCols) {
      // Sweep k, carrying the chains over each stretch in which the same rows are active.
      const int64_t width = std::min(kTileCols, cols - c);
      std::array<float, kTileRows * kTileCols> chains{};
      Tile<B> step = product.at(top, c);
      const View<float> out = step.out;
      step.first = {};
      step.resume = step.out = {chains.data(), kTileCols};
      Range active{0, 0};
      for (int64_t k = upper.begin; k < lower.end;) {
        while (active.end < height && ranges[active.end].begin <= k) ++active.end;
        while (ranges[active.begin].end <= k) ++active.begin;
        int64_t stop = ranges[active.begin].end;
        if (active.end < height) stop = std::min(stop, ranges[active.end].begin);
        if (!active.empty()) {
          run_whole_tile(over(step.at(active.begin, 0), {k, stop}), active.size(),
                         ceil_div(width, kLanes));
        }
        k = stop;
      }
      for (int64_t r = 0; r < height; ++r) {
        for_vectors({0, width}, [&](int64_t i, int64_t n) {
          store(load(out.row(r) + i, n) + load(step.out.row(r) + i), out.row(r) + i, n);
        });
      }
    }
  }
}
