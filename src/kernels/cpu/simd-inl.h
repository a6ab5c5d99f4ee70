// Vectors, and the contract's scalar rules restated on them.

using Vec = hn::Vec<hn::ScalableTag<float>>;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<uint16_t> kPairs;
constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr const char* kName = HWY_TARGET == HWY_AVX3   ? "cpu:avx512"
                              : HWY_TARGET == HWY_AVX2 ? "cpu:avx2"
                                                       : "cpu:neon";

HWY_INLINE Vec all(float x) { return hn::Set(kFloats, x); }
HWY_INLINE Vec zero() { return hn::Zero(kFloats); }
HWY_INLINE Vec fma(Vec a, Vec b, Vec c) { return hn::MulAdd(a, b, c); }

// Highway's DemoteTo truncates.
HWY_INLINE Vec round_finite_bfloat16(Vec x) {
  const auto bits = hn::BitCast(kWords, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1U));
  return hn::BitCast(kFloats,
                     hn::And(bits + odd + hn::Set(kWords, 0x7FFFU), hn::Set(kWords, 0xFFFF0000U)));
}

HWY_INLINE Vec round_bfloat16(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), all(std::numeric_limits<float>::quiet_NaN()),
                        round_finite_bfloat16(x));
}

HWY_INLINE Vec rounded(Vec x, Precision precision) {
  return precision == Precision::kBfloat16 ? round_bfloat16(x) : x;
}

// A uint16_t in memory is a BF16 value.
HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE Vec load(const uint16_t* from) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(kHalves, from))));
}
HWY_INLINE void store(Vec x, float* to) { hn::StoreU(x, kFloats, to); }
HWY_INLINE void store(Vec x, uint16_t* to) {
  const auto bits = hn::ShiftRight<16>(hn::BitCast(kWords, round_bfloat16(x)));
  hn::StoreU(hn::TruncateTo(kHalves, bits), kHalves, to);
}

// Two BF16 weights of one output, for neighbouring inputs. Each widens in one operation. The even
// input has the upper half, which is the one that a BF16 dot product takes first.
struct WeightPair {
  uint16_t odd;
  uint16_t even;
};

HWY_INLINE Vec load(const WeightPair* from, bool odd) {
  const auto words = hn::BitCast(kWords, load(reinterpret_cast<const float*>(from)));
  return hn::BitCast(kFloats,
                     odd ? hn::ShiftLeft<16>(words) : hn::And(words, hn::Set(kWords, 0xFFFF0000U)));
}

// The first `count` lanes; the others load as 0. Memory beyond them is not touched.
template <class T>
HWY_INLINE Vec load(const T* from, int64_t count) {
  if (count == kLanes) return load(from);
  std::array<T, kLanes> lanes{};
  std::memcpy(lanes.data(), from, count * sizeof(T));
  return load(lanes.data());
}
template <class T>
HWY_INLINE void store(Vec x, T* to, int64_t count) {
  if (count == kLanes) return store(x, to);
  std::array<T, kLanes> lanes;
  store(x, lanes.data());
  std::memcpy(to, lanes.data(), count * sizeof(T));
}

// The upper halves of two vectors' worth of values, as one vector of WeightPairs.
HWY_INLINE Vec to_pairs(Vec first, Vec second) {
  const auto halves =
      hn::ConcatOdd(kPairs, hn::BitCast(kPairs, second), hn::BitCast(kPairs, first));
  return hn::BitCast(kFloats, hn::RotateRight<16>(hn::BitCast(kWords, halves)));
}

// Writes body(first, second) for each two vectors of `from`, which is padded with zeros.
template <class Body>
HWY_INLINE HWY_FLATTEN void map_two_vectors(const float* from, int64_t size, float* to,
                                            const Body& body) {
  for (; size >= 2 * kLanes; size -= 2 * kLanes, from += 2 * kLanes, to += kLanes) {
    store(body(load(from), load(from + kLanes)), to);
  }
  if (size == 0) return;
  const Vec second = size > kLanes ? load(from + kLanes, size - kLanes) : zero();
  store(body(load(from, std::min(size, kLanes)), second), to);
}

// Calls body(i, count) on each vector's worth of `range`.
template <class Body>
HWY_INLINE HWY_FLATTEN void for_vectors(Range range, const Body& body) {
  int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) body(i, kLanes);
  if (i < range.end) body(i, range.end - i);
}

// Converts, if the two types differ.
template <class From, class To>
HWY_INLINE void copy_floats(const From* from, int64_t size, To* to) {
  for_vectors({0, size}, [&](int64_t i, int64_t n) { store(load(from + i, n), to + i, n); });
}

// scalar::row_sum of term(i, count). The range begins on a multiple of kRowLanes.
template <class Term>
HWY_INLINE HWY_FLATTEN double row_sum(Range range, const Term& term) {
  constexpr int64_t kVectors = kRowLanes / kLanes;
  double total = 0;
  for (int64_t block = range.begin / kRowBlock; block * kRowBlock < range.end; ++block) {
    const Range part = piece(block, kRowBlock, range.end).within(range);
    Vec sums[kVectors];
    for (Vec& sum : sums) sum = zero();
    int64_t i = part.begin;
    for (; i + kRowLanes <= part.end; i += kRowLanes) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums[v] += term(i + v * kLanes, kLanes);
    }
    std::array<float, kRowLanes> lanes;
    for (int64_t v = 0; v < kVectors; ++v) store(sums[v], &lanes[v * kLanes]);
    for (float* lane = lanes.data(); i < part.end; i += kLanes, lane += kLanes) {
      const int64_t count = std::min(kLanes, part.end - i);
      store(load(lane) + hn::IfThenElseZero(hn::FirstN(kFloats, count), term(i, count)), lane);
    }
    total += fold_lanes(lanes);
  }
  return total;
}

HWY_INLINE double dot(const float* a, const float* b, int64_t size) {
  return row_sum({0, size}, [&](int64_t i, int64_t n) { return load(a + i, n) * load(b + i, n); });
}

// scalar::row_max. Highway's Max treats NaN differently on x86 and Arm.
HWY_INLINE float row_max(const float* x, int64_t size) {
  const auto larger = [](Vec best, Vec value) { return hn::IfThenElse(value > best, value, best); };
  Vec best = all(-math::kInfinity);
  Vec other = best;
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    best = larger(best, load(x + i));
    other = larger(other, load(x + i + kLanes));
  }
  for_vectors({i, size}, [&](int64_t j, int64_t n) {
    best = larger(best, hn::IfThenElse(hn::FirstN(kFloats, n), load(x + j, n), best));
  });
  return hn::GetLane(hn::MaxOfLanes(kFloats, larger(best, other))) + 0.0F;
}

HWY_INLINE Vec exp(Vec x) {
  // Lanes out of range go through as 0, since garbage could be denormal and slow.
  const auto low = x < all(math::kExpMin);
  const Vec safe = hn::IfThenZeroElse(low, x);
  const Vec shifted = fma(safe, all(math::kLog2E), all(math::kExpShifter));
  const Vec n = shifted - all(math::kExpShifter);
  const Vec r = fma(n, all(-math::kLn2Low), fma(n, all(-math::kLn2High), safe));
  Vec p = all(math::kExpTaylor[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < math::kExpTaylor.size(); ++i) p = fma(p, r, all(math::kExpTaylor[i]));
  const Vec result = p * hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  return hn::IfThenElse(x > all(math::kExpMax), all(math::kInfinity),
                        hn::IfThenZeroElse(low, result));
}

HWY_INLINE Vec sigmoid(Vec x) { return all(1.0F) / (all(1.0F) + exp(hn::Neg(x))); }

HWY_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec p = all(math::kTanhTaylor[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < math::kTanhTaylor.size(); ++i)
    p = fma(p, square, all(math::kTanhTaylor[i]));
  const Vec e = exp(all(-2.0F) * hn::Abs(x));
  return hn::IfThenElse(hn::Abs(x) < all(math::kTanhSeriesEnd), fma(p * square, x, x),
                        hn::CopySign((all(1.0F) - e) / (all(1.0F) + e), x));
}

// Rows of a matrix. A null view is absent.
template <class T>
struct View {
  T* data = nullptr;
  int64_t stride = 0;

  HWY_INLINE T* row(int64_t r) const { return data + r * stride; }
  HWY_INLINE View at(int64_t r, int64_t c) const {
    return data != nullptr ? View{row(r) + c, stride} : View{};
  }
};

HWY_INLINE View<float> view(const Tensor& tensor) { return {tensor.data(), tensor.cols()}; }

// Asks for all the cache lines at once, so that their latencies overlap.
template <class T>
HWY_INLINE void prefetch_rows(View<const T> view, int64_t rows, int64_t cols) {
  constexpr int64_t kLine = kLineFloats * sizeof(float) / sizeof(T);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; c += kLine) __builtin_prefetch(view.row(r) + c, 0, 2);
  }
}

// Each round takes even and odd lanes apart; log2(kLanes) rounds transpose the square.
HWY_INLINE void transpose_square(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// to[c][r] = from[r][c]. Each row written is padded with zeros to whole vectors.
template <class From, class To>
void transpose(View<From> from, int64_t rows, int64_t cols, View<To> to) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < cols; c += kLanes) {
      const int64_t height = std::min(kLanes, rows - r);
      const int64_t width = std::min(kLanes, cols - c);
      if (height == kLanes && width == kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) square[i] = load(from.row(r + i) + c);
        transpose_square(square);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) store(square[i], to.row(c + i) + r);
      } else {
        Vec square[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) {
          square[i] = i < height ? load(from.row(r + i) + c, width) : zero();
        }
        transpose_square(square);
        for (int64_t i = 0; i < width; ++i) store(square[i], to.row(c + i) + r);
      }
    }
  }
}
