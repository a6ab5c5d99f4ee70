// The one inner loop under every portable matmul, forward and backward, attention's included. Lanes
// and registers hold different outputs, so each output is a plain chain whatever the tile's shape.

constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;  // 16 registers, or 32
constexpr int64_t kTileCols = kTileVectors * kLanes;

// out = second + (first + chain), with chain[r][c] = resume + sum over k of a[r][k] * b[k][c].
// That is rounded, and then added to `base` and rounded again. Absent views are left out, and any
// of them may be `out` itself. If b is of ModeratePairs, so is a, and k counts pairs.
template <class B>
struct Tile {
  const float* a = nullptr;  // a[r][k] is at r * a_row + k * a_step
  int64_t a_row = 0;
  int64_t a_step = 1;
  View<const B> b;  // read in whole vectors; a row of WeightPairs holds two steps of k
  int64_t depth = 0;
  View<float> resume;
  View<float> first;
  View<float> second;
  View<float> base;
  View<float> out;
  Precision precision = Precision::kFloat32;
  Arithmetic arithmetic = Arithmetic::kPortable;  // any other goes to emulate_mma()
  // Memory wanted soon, fetched a step for each row of b while the arithmetic runs.
  const std::byte* ahead = nullptr;
  int64_t ahead_step = 0;

  HWY_INLINE Tile at(int64_t r, int64_t c) const {
    Tile part = *this;
    part.a += r * a_row;
    part.b = b.at(0, c);
    part.resume = resume.at(r, c);
    part.first = first.at(r, c);
    part.second = second.at(r, c);
    part.base = base.at(r, c);
    part.out = out.at(r, c);
    return part;
  }
};

// Calls body(r, v) with constants, so that arrays indexed by them live in registers.
template <int64_t kRows, int64_t kVectors, class Body>
HWY_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 8
  for (int64_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) body(r, v);
  }
}

template <class B, int64_t kRows, int64_t kVectors>
HWY_NOINLINE HWY_FLATTEN void whole_tile(const Tile<B>& tile) {
  Vec sums[kRows][kVectors];
  const auto each = [&](const auto& body) {
    unrolled<kRows, kVectors>([&](int64_t r, int64_t v) { body(sums[r][v], r, v * kLanes); });
  };
  const auto add = [&](View<float> term) {
    if (term.data == nullptr) return;
    each([&](Vec& sum, int64_t r, int64_t c) { sum = load(term.row(r) + c) + sum; });
  };

  const View<float> out = tile.out;
  each([&](Vec& sum, int64_t r, int64_t c) {
    sum = zero();
    __builtin_prefetch(out.row(r) + c, 1);
  });
  if (const View<float> resume = tile.resume; resume.data != nullptr) {
    each([&](Vec& sum, int64_t r, int64_t c) { sum = load(resume.row(r) + c); });
  }

  const float* a = tile.a;
  const B* b = tile.b.data;
  const std::byte* ahead =
      tile.ahead_step != 0 ? tile.ahead : reinterpret_cast<const std::byte*>(a);
  const auto step = [&](const auto& right_vector) {
    Vec right[kVectors];
    unrolled<1, kVectors>([&](int64_t, int64_t v) { right[v] = right_vector(b + v * kLanes); });
    unrolled<kRows, kVectors>([&](int64_t r, int64_t v) {
      if constexpr (std::is_same_v<B, ModeratePair>) {
        sums[r][v] = dot_pairs(all(a[r * tile.a_row]), right[v], sums[r][v]);
      } else {
        sums[r][v] = fma(all(a[r * tile.a_row]), right[v], sums[r][v]);
      }
    });
    a += tile.a_step;
  };
  const auto next_row = [&] {
    // BF16 is streamed from memory, so it fetches as much as it reads.
    constexpr int64_t kLines =
        std::is_same_v<B, float> ? 1 : ceil_div(kVectors * kLanes * sizeof(B), kLineBytes);
    unrolled<1, kLines>(
        [&](int64_t, int64_t i) { __builtin_prefetch(ahead + i * kLineBytes, 0, 2); });
    b += tile.b.stride;
    ahead += tile.ahead_step;
  };
  if constexpr (std::is_same_v<B, WeightPair>) {
    for (int64_t k = tile.depth / 2; k > 0; --k) {
      step([](const WeightPair* from) { return load(from, false); });
      asm("" : "+r"(b));  // loads the pairs again, since no register is free to hold them
      step([](const WeightPair* from) { return load(from, true); });
      next_row();
    }
    if (tile.depth % 2 != 0) step([](const WeightPair* from) { return load(from, false); });
  } else {
    for (int64_t k = tile.depth; k > 0; --k) {
      step([](const B* from) { return load(from); });
      next_row();
    }
  }

  add(tile.first);
  add(tile.second);
  // Round, and if there is a base, add it and round again. The loop keeps the code small.
  for (int roundings = tile.base.data != nullptr ? 2 : 1; roundings > 0; --roundings) {
    if (tile.precision == Precision::kBfloat16) {
      each([&](Vec& sum, int64_t, int64_t) { sum = round_bfloat16(sum); });
    }
    if (roundings == 2) add(tile.base);
  }
  each([&](Vec& sum, int64_t r, int64_t c) { store(sum, out.row(r) + c); });
}

template <class B, size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&whole_tile<B, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

template <class B>
HWY_INLINE void run_whole_tile(const Tile<B>& tile, int64_t rows, int64_t vectors) {
  static constexpr auto kTable =
      tile_table<B>(std::make_index_sequence<kTileRows * kTileVectors>());
  kTable[(rows - 1) * kTileVectors + vectors - 1](tile);
}

// A tile whose columns end inside a vector works on padded copies.
template <class B>
HWY_NOINLINE void ragged_tile(Tile<B> tile, int64_t rows, int64_t cols) {
  std::array<std::array<float, kTileRows * kTileCols>, 5> copies;
  const View<float> out = tile.out;
  size_t used = 0;
  for (View<float>* input : {&tile.resume, &tile.first, &tile.second, &tile.base}) {
    if (input->data == nullptr) continue;
    const View<float> padded{copies[used++].data(), kTileCols};
    for (int64_t r = 0; r < rows; ++r) {
      for_vectors({0, cols}, [&](int64_t c, int64_t n) {
        store(load(input->row(r) + c, n), padded.row(r) + c);
      });
    }
    *input = padded;
  }
  tile.out = {copies[used].data(), kTileCols};
  run_whole_tile(tile, rows, ceil_div(cols, kLanes));
  for (int64_t r = 0; r < rows; ++r) copy_floats(tile.out.row(r), cols, out.row(r));
}

// At most kTileRows by kTileCols.
template <class B>
HWY_INLINE void run_tile(const Tile<B>& tile, int64_t rows, int64_t cols) {
  if (cols % kLanes == 0) {
    run_whole_tile(tile, rows, cols / kLanes);
  } else {
    ragged_tile(tile, rows, cols);
  }
}
