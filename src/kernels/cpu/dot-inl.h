// AVX-512's BF16 dot product, which does two terms of a chain in the time of one FMA.
//
// In each lane it is two FMAs, rounded to nearest, that take denormals as 0 and flush them to 0.
// So it is used only on *moderate* operands: BF16 values that are 0, or in [2^-56, 2^56) by size.
// Each of those is a multiple of 2^-63, so every product and every sum in a chain is a multiple of
// 2^-126 and cannot be denormal. It would take 2^16 such products to overflow.
//
// A chain of odd length is padded with a product of +0. That changes no sum but -0, and a chain
// that starts at +0 and never underflows cannot reach -0.

constexpr bool kHasDotProduct = HWY_TARGET == HWY_AVX3;
constexpr const char* kDotProductName = "cpu:avx512bf16";

// A WeightPair that is known to be moderate.
struct ModeratePair : WeightPair {};

// A vector of pairs passes for one of floats, as it is only moved.
HWY_INLINE Vec load(const ModeratePair* from) { return load(reinterpret_cast<const float*>(from)); }

// The instructions are in assembly so that the rest of the target runs on CPUs that lack them.
#if HWY_TARGET == HWY_AVX3
// fma(a.odd, b.odd, fma(a.even, b.even, sum))
HWY_INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

// Rounds to BF16, with denormals as 0. Neighbouring lanes become a pair, those of `first` first.
HWY_INLINE Vec round_to_pairs(Vec first, Vec second) {
  Vec pairs;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs.raw) : "v"(second.raw), "v"(first.raw));
  return pairs;
}

// Copies every other word, and shifts one copy: {a, b, c, d} becomes {a >> bits, a, c >> bits, c},
// or with `upper`, {b >> bits, b, d >> bits, d}. The bits that enter at the top are of no use.
HWY_INLINE Vec spread_word(Vec words, bool upper, int bits) {
  const uint64_t offsets =
      0x18100800'18100800 + 0x01010101ULL * bits + (upper ? 0x20202020'20202020 : 0);
  Vec spread;
  asm("vpmultishiftqb %2, %1, %0"
      : "=v"(spread.raw)
      : "v"(_mm512_set1_epi64(offsets)), "v"(words.raw));
  return spread;
}

// Whether this CPU's instruction is what the proof above takes it for. The trials include
// zeros of both signs and sums that cancel.
bool dot_product_is_two_fmas() {
  constexpr int64_t kTrials = 64;
  const StandardFloatMode mode;
  std::vector<float> values(5 * kLanes * kTrials);
  Random(0, Purpose::kInitialisation).normal(0, 0, 1, values);
  for (float& value : std::span(values).first(values.size() / 2)) value = std::round(value);
  const auto bits = [](Vec x) { return hn::BitCast(kWords, x); };
  const auto same = [&](Vec a, Vec b) { return hn::AllTrue(kWords, bits(a) == bits(b)); };
  const auto pair = [&](Vec even, Vec odd) {
    return hn::BitCast(kFloats, hn::Or(bits(even), hn::ShiftRight<16>(bits(odd))));
  };
  for (int64_t trial = 0; trial < kTrials; ++trial) {
    const auto drawn = [&](int64_t i) { return load(&values[(5 * trial + i) * kLanes]); };
    const auto factor = [&](int64_t i) { return round_bfloat16(drawn(i)); };
    const Vec dot = dot_pairs(pair(factor(0), factor(1)), pair(factor(2), factor(3)), drawn(4));
    if (!same(dot, fma(factor(1), factor(3), fma(factor(0), factor(2), drawn(4))))) return false;
  }
  return true;
}
#else
// For code under `if constexpr (kHasDotProduct)`.
template <class V>
V dot_pairs(V a, V b, V sum);
template <class V>
V round_to_pairs(V first, V second);
template <class V>
V spread_word(V words, bool upper, int bits);
#endif

// Whether all the pairs that it has seen are moderate.
class ModerateCheck {
 public:
  HWY_INLINE ModerateCheck() : below_least_(hn::Set(kPairs, 0xFFFF)), most_(hn::Zero(kPairs)) {}

  HWY_INLINE void add(Vec pairs) {
    const auto sizes = hn::And(hn::BitCast(kPairs, pairs), hn::Set(kPairs, 0x7FFF));
    below_least_ = hn::Min(below_least_, sizes - hn::Set(kPairs, 1));  // a 0 wraps round
    most_ = hn::Max(most_, sizes);
  }

  HWY_INLINE bool passed() const {
    constexpr uint16_t kLeast = (127 - 56) << 7;
    constexpr uint16_t kBeyond = (127 + 56) << 7;
    const auto too_small = hn::Lt(below_least_, hn::Set(kPairs, kLeast - 1));
    const auto too_large = hn::Gt(most_, hn::Set(kPairs, kBeyond - 1));
    return hn::AllFalse(kPairs, hn::Or(too_small, too_large));
  }

 private:
  hn::Vec<decltype(kPairs)> below_least_;
  hn::Vec<decltype(kPairs)> most_;
};

// Whole vectors of pairs.
bool are_moderate(const float* pairs, int64_t count) {
  ModerateCheck check;
  for (int64_t i = 0; i < count; i += kLanes) check.add(load(pairs + i));
  return check.passed();
}

// Whether the lower half of every lane is 0.
HWY_INLINE bool is_bfloat16(Vec x) {
  return hn::AllTrue(kWords, hn::ShiftLeft<16>(hn::BitCast(kWords, x)) == hn::Zero(kWords));
}

// Whether x begins with BF16 values. A guess at whether narrowing it is worth a try.
HWY_INLINE bool looks_rounded(const Tensor& x) {
  return x.size() > 0 && is_bfloat16(load(x.data(), std::min(x.size(), kLanes)));
}

// Writes rows of values as pairs, padded with zeros to whole vectors. Returns whether they are
// moderate; if not, what it wrote is of no use.
HWY_NOINLINE HWY_FLATTEN bool narrow_rows(View<float> from, int64_t rows, int64_t cols,
                                          View<float> to) {
  ModerateCheck check;
  Vec bits = zero();
  for (int64_t r = 0; r < rows; ++r) {
    map_two_vectors(from.row(r), cols, to.row(r), [&](Vec first, Vec second) {
      bits = hn::Or(bits, hn::Or(first, second));
      const Vec pairs = to_pairs(first, second);
      check.add(pairs);
      return pairs;
    });
  }
  return check.passed() && is_bfloat16(bits);
}

// The left operand of dot products. It caches the last conversion, which a task's next block reuses
// if it reads the same rows and inputs.
class NarrowedRows {
 public:
  // The most values that it takes at once. They stay in the L2 cache.
  static constexpr int64_t kCapacity = 384 * 1024;

  explicit NarrowedRows(Scratch& scratch) : scratch_(scratch) {}

  // Absent if the values are not moderate.
  View<float> of(View<float> from, int64_t rows, int64_t cols) {
    const Source source{from.data, from.stride, rows, cols};
    if (std::exchange(source_, source) == source) return pairs_;
    // An odd number of cache lines to a row, so that rows fall in different sets.
    const int64_t stride = (ceil_div(cols, 2 * kLineFloats) | 1) * kLineFloats;
    pairs_ = {scratch_.narrowed.floats(rows * stride), stride};
    if (!narrow_rows(from, rows, cols, pairs_)) pairs_ = {};
    return pairs_;
  }

 private:
  using Source = std::tuple<const float*, int64_t, int64_t, int64_t>;

  Scratch& scratch_;
  Source source_;
  View<float> pairs_;
};
