// Tensor cores, emulated: mma() for two vectors of outputs at a time. A product of BF16 values is
// exact in FP32, so scaling it by a power of two and converting it to an integer is the cut that a
// tensor core makes. A block that comes near the ends of FP32's range goes to mma() itself.

using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<int16_t> kShorts;

constexpr int64_t kMmaRows = 32;
constexpr int64_t kMmaCols = 2 * kLanes;

// The search for a block's largest exponent runs on 16-bit lanes: each word holds those of both
// vectors. A product's or a sum's is stored as its FP32 field plus kExponentBias. Zeros lie far
// below that, and infinities and NaNs far above.
constexpr int kExponentBias = 512;
constexpr int kZeroExponent = -2048;
constexpr int kSpecialExponent = 8192;
// Between these fields, a unit is a normal number and no sum overflows.
constexpr int kLeastField = 37;
constexpr int kLargestField = 247;

HWY_INLINE Ints ints(int32_t x) { return hn::Set(kInts, x); }
HWY_INLINE Ints field_of(Vec x) { return hn::ShiftRight<23>(hn::BitCast(kInts, x)) & ints(0xFF); }
HWY_INLINE Ints side_by_side(Ints high, Ints low) {
  return hn::ShiftLeft<16>(high) | (low & ints(0xFFFF));
}

HWY_INLINE Ints operand_exponent(Vec x) {
  const Ints field = field_of(x);
  const Ints finite = hn::IfThenElse(hn::RebindMask(kInts, x == zero()), ints(kZeroExponent),
                                     hn::Max(field, ints(1)));
  return hn::IfThenElse(field == ints(0xFF), ints(kSpecialExponent), finite);
}

// Highway's ConvertTo spends three more operations on lanes that are out of range.
HWY_INLINE Ints truncated(Vec x) {
#if HWY_TARGET == HWY_AVX3
  return Ints{_mm512_maskz_cvttps_epi32(0xFFFF, x.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Ints{_mm256_cvttps_epi32(x.raw)};
#else
  return hn::ConvertTo(kInts, x);
#endif
}

// One instruction's terms of a row of a.
struct alignas(64) RowTerms {
  MmaTerms values;
  std::array<int32_t, kMmaDepth> exponents;

  // Term k is at from[k * step]. Those outside `taken` are zeros.
  HWY_INLINE void set(const float* from, int64_t step, Range taken) {
    if (step != 1 || taken.size() != kMmaDepth) {
      values = {};
      for (int64_t k = taken.begin; k < taken.end; ++k) values[k] = from[k * step];
      from = values.data();
    }
    for (int64_t k = 0; k < kMmaDepth; k += kLanes) {
      const Vec x = round_bfloat16(load(from + k));
      const Ints exponent = operand_exponent(x) + ints(kExponentBias - 127);
      store(x, &values[k]);
      hn::Store(side_by_side(exponent, exponent), kInts, &exponents[k]);
    }
  }
};

// One instruction's terms of kMmaCols columns of b.
struct alignas(64) ColumnTerms {
  float values[kMmaDepth][kMmaCols];
  int32_t exponents[kMmaDepth][kLanes];

  template <class B>
  HWY_INLINE void set(View<const B> from, Range taken, int64_t cols) {
    for (int64_t k = 0; k < kMmaDepth; ++k) {
      Ints halves[2];
#pragma GCC unroll 2
      for (int64_t v = 0; v < 2; ++v) {
        const int64_t count = std::min(cols - v * kLanes, kLanes);
        const bool inside = taken.begin <= k && k < taken.end && count > 0;
        Vec x = inside ? load(from.row(k) + v * kLanes, count) : zero();
        if constexpr (std::is_same_v<B, float>) x = round_bfloat16(x);
        store(x, &values[k][v * kLanes]);
        halves[v] = operand_exponent(x);
      }
      hn::Store(side_by_side(halves[0], halves[1]), kInts, exponents[k]);
    }
  }
};

// Adds the block that begins at term `first` to c. False if c is then wrong in any lane.
template <Arithmetic kArithmetic>
HWY_INLINE bool add_mma_block(const RowTerms& a, const ColumnTerms& b, int first, Vec (&c)[2]) {
  constexpr int kBlock = profile_of(kArithmetic).block;
  constexpr int kFraction = profile_of(kArithmetic).fraction_bits;
  const auto shorts = [](Ints x) { return hn::BitCast(kShorts, x); };
  const auto field = [](int value) {
    return hn::Set(kShorts, static_cast<int16_t>(value + kExponentBias));
  };
  const auto exponent = [](Vec x) {
    return hn::IfThenZeroElse(hn::RebindMask(kInts, x == zero()),
                              field_of(x) | ints(kExponentBias));
  };

  auto largest = shorts(hn::ShiftLeft<16>(exponent(c[0])) | exponent(c[1]));
#pragma GCC unroll 16
  for (int k = first; k < first + kBlock; ++k) {
    largest =
        hn::Max(largest, shorts(ints(a.exponents[k])) + shorts(hn::Load(kInts, b.exponents[k])));
  }
  const auto extreme = hn::Or(hn::And(largest > hn::Zero(kShorts), largest < field(kLeastField)),
                              largest > field(kLargestField));
  const Ints both = hn::BitCast(kInts, hn::Max(largest, field(kLeastField)));
  const Ints powers[2] = {hn::ShiftLeft<23>(hn::ShiftRight<16>(both)), hn::ShiftLeft<23>(both)};

  Ints wrong = hn::BitCast(kInts, hn::VecFromMask(kShorts, extreme));
  Vec per_unit[2];
  Ints units[2];
  unrolled<1, 2>([&](int64_t, int64_t v) {
    per_unit[v] =
        hn::BitCast(kFloats, ints(static_cast<int32_t>((254U + kFraction) << 23)) - powers[v]);
    units[v] = truncated(c[v] * per_unit[v]);
  });
#pragma GCC unroll 16
  for (int k = first; k < first + kBlock; ++k) {
    unrolled<1, 2>([&](int64_t, int64_t v) {
      units[v] += truncated(all(a.values[k]) * load(&b.values[k][v * kLanes]) * per_unit[v]);
    });
  }
  unrolled<1, 2>([&](int64_t, int64_t v) {
    const Ints size = hn::Abs(units[v]);
    // Hopper's sum can pass 2^31 by less than 2^26, and has then wrapped round to within that.
    if constexpr (kBlock << kFraction == 1 << 29)
      wrong |= hn::BroadcastSignBit(size + ints(1 << 26));
    // This clears the first bit that FP32 has no room for, so rounding to nearest goes down.
    const Vec cut = hn::ConvertTo(kFloats, hn::AndNot(hn::ShiftRight<24>(size), size));
    const Vec unit = hn::BitCast(kFloats, powers[v] - ints(kFraction << 23));
    c[v] = hn::CopySignToAbs(cut * unit, hn::BitCast(kFloats, units[v]));
  });
  return hn::AllTrue(kInts, wrong == ints(0));
}

// One instruction for each of `rows` rows of chains.
template <Arithmetic kArithmetic>
HWY_NOINLINE HWY_FLATTEN void run_mma(const RowTerms* a, int64_t rows, const ColumnTerms& b,
                                      float (*chains)[kMmaCols]) {
  for (int64_t r = 0; r < rows; ++r) {
    Vec c[2] = {load(chains[r]), load(chains[r] + kLanes)};
    bool right = true;
#pragma GCC unroll 2
    for (int first = 0; first < kMmaDepth; first += profile_of(kArithmetic).block) {
      right &= add_mma_block<kArithmetic>(a[r], b, first, c);
    }
    if (HWY_LIKELY(right)) {
      store(c[0], chains[r]);
      store(c[1], chains[r] + kLanes);
      continue;
    }
    for (int64_t j = 0; j < kMmaCols; ++j) {
      MmaTerms column;
      for (int64_t k = 0; k < kMmaDepth; ++k) column[k] = b.values[k][j];
      chains[r][j] = mma(kArithmetic, a[r].values, column, chains[r][j]);
    }
  }
}

// Rows [0, rows) by columns `cols` of a product. If given, panel(c) is b from column c on, and
// terms(r) are the only ones that row r takes; both their ends rise with r.
template <class B>
HWY_NOINLINE void emulate_mma(const Tile<B>& product, int64_t rows, Range cols,
                              const std::function<View<const B>(int64_t)>& panel = {},
                              const std::function<Range(int64_t)>& terms = {}) {
  constexpr int64_t kSteps = kChainLength / kMmaDepth;  // of a, ready at once
  const auto run = product.arithmetic == Arithmetic::kAmpere ? run_mma<Arithmetic::kAmpere>
                                                             : run_mma<Arithmetic::kHopper>;
  const auto in_step = [](Range range, int64_t step) {
    return range.shifted(-step * kMmaDepth).within({0, kMmaDepth});
  };
  RowTerms a[kSteps][kMmaRows];
  ColumnTerms b;
  for (int64_t top = 0; top < rows; top += kMmaRows) {
    const int64_t height = std::min(kMmaRows, rows - top);
    std::array<Range, kMmaRows> taken;
    for (int64_t r = 0; r < height; ++r)
      taken[r] = terms ? terms(top + r) : Range{0, product.depth};
    const Range any{taken[0].begin, taken[height - 1].end};
    const Range steps{any.begin / kMmaDepth, any.empty() ? 0 : ceil_div(any.end, kMmaDepth)};

    for (int64_t c = cols.begin; c < cols.end; c += kMmaCols) {
      const Tile<B> tile = product.at(top, c);
      const View<const B> right = panel ? panel(c) : tile.b;
      const int64_t width = std::min(kMmaCols, cols.end - c);
      const auto each_vector = [&](const auto& body) {
        for (int64_t r = 0; r < height; ++r) {
          for_vectors({0, width}, [&](int64_t j, int64_t n) { body(r, j, n); });
        }
      };
      float chains[kMmaRows][kMmaCols];
      std::memset(chains, 0, height * sizeof chains[0]);
      if (tile.resume.data != nullptr) {
        each_vector([&](int64_t r, int64_t j, int64_t n) {
          store(load(tile.resume.row(r) + j, n), chains[r] + j);
        });
      }
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        RowTerms* left = a[step % kSteps];
        for (int64_t r = 0; (c == cols.begin || steps.size() > kSteps) && r < height; ++r) {
          left[r].set(tile.a + r * tile.a_row + step * kMmaDepth * tile.a_step, tile.a_step,
                      in_step(taken[r], step));
        }
        b.set(right.at(step * kMmaDepth, 0), in_step(any, step), width);
        run(left, height, b, chains);
      }
      each_vector([&](int64_t r, int64_t j, int64_t n) {
        Vec sum = load(chains[r] + j);
        if (tile.first.data != nullptr) sum = load(tile.first.row(r) + j, n) + sum;
        if (tile.second.data != nullptr) sum = load(tile.second.row(r) + j, n) + sum;
        store(rounded(sum, tile.precision), tile.out.row(r) + j, n);
      });
    }
  }
}
