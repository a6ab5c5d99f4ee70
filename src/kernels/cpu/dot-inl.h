// AVX-512's BF16 dot product, which does two terms of a chain in the time of one FMA.
//
// In each lane it is two FMAs, rounded to nearest, that take denormals as 0 and flush them to 0.
// So it is used only on *moderate* operands: BF16 values that are 0, or in [2^-56, 2^56) by size.
// Each of those is a multiple of 2^-63, so every product and every sum in a chain is a multiple of
// 2^-126 and cannot be denormal. Nor can 256 such products overflow.

constexpr bool kHasDotProduct = HWY_TARGET == HWY_AVX3;
constexpr const char* kDotProductName = "cpu:avx512bf16";

// A WeightPair that is known to be moderate.
struct ModeratePair : WeightPair {};

// A vector of pairs passes for one of floats, as it is only moved.
HWY_INLINE Vec load(const ModeratePair* from) { return load(reinterpret_cast<const float*>(from)); }

// Swaps the halves of each word, between the order of memory and that of a WeightPair.
HWY_INLINE Vec swap_halves(Vec pairs) {
  return hn::BitCast(kFloats, hn::RotateRight<16>(hn::BitCast(kWords, pairs)));
}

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

// Both lanes of each 64 bits get its lower or upper word, the first lane without `bits` low bits.
// What enters at the top is of no use.
HWY_INLINE Vec spread_word(Vec words, bool upper, int bits) {
  const uint64_t offsets =
      0x18100800'18100800 + 0x01010101ULL * bits + (upper ? 0x20202020'20202020 : 0);
  Vec spread;
  asm("vpmultishiftqb %2, %1, %0"
      : "=v"(spread.raw)
      : "v"(_mm512_set1_epi64(offsets)), "v"(words.raw));
  return spread;
}

// Whether this CPU's instruction is what the proof above takes it for.
bool dot_product_is_two_fmas() {
  constexpr int64_t kTrials = 64;
  const StandardFloatMode mode;
  std::vector<float> values(5 * kLanes * kTrials);
  Random(0, Purpose::kInitialisation).normal(0, 0, 1, values);
  for (const float* next = values.data(); next != values.data() + values.size();
       next += 5 * kLanes) {
    const auto factor = [&](int64_t i) { return round_bfloat16(load(next + i * kLanes)); };
    const auto pair = [&](int64_t i) { return hn::Or(factor(i), swap_halves(factor(i + 1))); };
    const Vec sum = load(next + 4 * kLanes);
    const Vec expected = fma(factor(1), factor(3), fma(factor(0), factor(2), sum));
    if (!hn::AllTrue(kFloats, dot_pairs(pair(0), pair(2), sum) == expected)) return false;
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
    return hn::AllFalse(kPairs, hn::Or(below_least_<hn::Set(kPairs, kLeast - 1), most_> hn::Set(
                                    kPairs, kBeyond - 1)));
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

// Writes a row of values as pairs, padded with zeros to whole vectors. Returns whether they are
// moderate; if not, what it wrote is of no use.
HWY_INLINE bool narrow_row(const float* from, int64_t size, float* to) {
  ModerateCheck check;
  auto bits = hn::Zero(kWords);
  const auto narrow = [&](Vec first, Vec second) {
    bits = hn::Or3(bits, hn::BitCast(kWords, first), hn::BitCast(kWords, second));
    const Vec pairs = hn::BitCast(
        kFloats, hn::ConcatOdd(kPairs, hn::BitCast(kPairs, second), hn::BitCast(kPairs, first)));
    check.add(pairs);
    store(swap_halves(pairs), std::exchange(to, to + kLanes));
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) narrow(load(from + i), load(from + i + kLanes));
  if (const int64_t rest = size - i; rest > 0) {
    narrow(load(from + i, std::min(rest, kLanes)),
           rest > kLanes ? load(from + i + kLanes, rest - kLanes) : zero());
  }
  return check.passed() && hn::AllTrue(kWords, hn::ShiftLeft<16>(bits) == hn::Zero(kWords));
}

HWY_NOINLINE HWY_FLATTEN bool narrow_rows(View<float> from, int64_t rows, int64_t cols,
                                          View<float> to) {
  for (int64_t r = 0; r < rows; ++r) {
    if (!narrow_row(from.row(r), cols, to.row(r))) return false;
  }
  return true;
}

// Whether a row begins with BF16 values. A guess at whether narrowing it is worth a try.
HWY_INLINE bool looks_rounded(const float* row, int64_t size) {
  const auto bits = hn::BitCast(kWords, load(row, std::min(size, kLanes)));
  return hn::AllTrue(kWords, hn::ShiftLeft<16>(bits) == hn::Zero(kWords));
}

// The left operand of dot products. Neighbouring blocks of a task mostly have the same one, so the
// last is kept.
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
