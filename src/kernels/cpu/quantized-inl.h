// Widening quantised weights. A lane holds one output's word of codes, so a vector of words gives
// that many outputs' weights for several inputs in turn.

// Inputs that are widened together. They share a scale.
constexpr int64_t kCellInputs = 4;
static_assert(Coding::kLeastPackedGroup % (2 * kCellInputs) == 0);

constexpr hn::ScalableTag<uint8_t> kBytes;

// Byte `index` of each of the 16 levels: a table for a byte shuffle.
constexpr std::array<uint8_t, 16> level_bytes(Codebook codebook, int index) {
  std::array<uint8_t, 16> bytes{};
  for (size_t code = 0; code < bytes.size(); ++code) {
    bytes[code] = std::bit_cast<uint32_t>(kLevels.of(codebook)[code]) >> 8 * index & 0xFF;
  }
  return bytes;
}

// Calls emit(i, levels) for each of a cell's inputs, in order. A word of 4-bit codes has two cells.
template <Codebook kBook, class Emit>
HWY_INLINE void decode_cell(Vec loaded, bool second, const Emit& emit) {
  const auto words = hn::BitCast(kWords, loaded);
  if constexpr (kBook == Codebook::kE4m3) {
#pragma GCC unroll 4
    for (int i = 0; i < kCellInputs; ++i) {
      const auto top = hn::ShiftLeftSame(words, 24 - 8 * i);
      const auto fields = hn::And(hn::ShiftRight<4>(top), hn::Set(kWords, 0x07F00000U));
      const Vec normal = hn::BitCast(kFloats, fields + hn::Set(kWords, 120U << 23));
      // An exponent of 0 has no leading one, and then the second is both right and smaller.
      emit(i, hn::CopySignToAbs(hn::Min(normal, fma(normal, all(2.0F), all(-0x1p-6F))),
                                hn::BitCast(kFloats, top)));
    }
  } else if constexpr (kLanes == 16) {
    // A vector holds all the levels, and AVX-512's look-up reads only an index's lowest 4 bits.
    const Vec levels = load(kLevels.of(kBook));
#pragma GCC unroll 4
    for (int i = 0; i < kCellInputs; ++i) {
      const auto codes = hn::ShiftRightSame(words, 4 * (second * kCellInputs + i));
      emit(i, hn::TableLookupLanes(levels, hn::IndicesFromVec(kFloats, codes)));
    }
  } else {
    static constexpr std::array kTables = {level_bytes(kBook, 0), level_bytes(kBook, 1),
                                           level_bytes(kBook, 2), level_bytes(kBook, 3)};
    // Each level's four bytes are looked up apart. Interleaving them sends word i of every 16 bytes
    // to vector i, so that word first gathers input i's codes from all four.
    static constexpr std::array<std::array<uint8_t, 16>, 2> kGathers = {
        {{0, 4, 8, 12, 0, 4, 8, 12, 1, 5, 9, 13, 1, 5, 9, 13},
         {2, 6, 10, 14, 2, 6, 10, 14, 3, 7, 11, 15, 3, 7, 11, 15}}};
    static constexpr std::array<uint32_t, 4> kHalfShifts = {0, 4, 0, 4};
    const auto gathered = hn::TableLookupBytes(
        words, hn::BitCast(kWords, hn::LoadDup128(kBytes, kGathers[second].data())));
    const auto codes =
        hn::And(hn::BitCast(kBytes, gathered >> hn::LoadDup128(kWords, kHalfShifts.data())),
                hn::Set(kBytes, 15));
    const auto byte = [&](int index) {
      return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTables[index].data()), codes);
    };
    const auto interleave = [](auto tag, bool upper, auto low, auto high) {
      return upper ? hn::InterleaveUpper(tag, low, high) : hn::InterleaveLower(tag, low, high);
    };
#pragma GCC unroll 4
    for (int i = 0; i < kCellInputs; ++i) {
      const auto half = [&](int first) {
        if (kBook == Codebook::kE2m1 && first == 0) return hn::Zero(kPairs);
        return hn::BitCast(kPairs, interleave(kBytes, i >= 2, byte(first), byte(first + 1)));
      };
      emit(i, hn::BitCast(kFloats, interleave(kPairs, i % 2 != 0, half(0), half(2))));
    }
  }
}

// Lane i of the lower half goes to lane 2i, and that of the upper half to 2i + 1.
HWY_INLINE Vec interleave_halves(Vec x) {
  const auto lanes = hn::Iota(kWords, 0);
  const auto half = hn::OddEven(hn::Set(kWords, kLanes / 2), hn::Zero(kWords));
  return hn::TableLookupLanes(x, hn::IndicesFromVec(kFloats, hn::ShiftRight<1>(lanes) + half));
}

// One panel of a quantised matrix. `kRounds` is whether its weights need rounding to BF16.
template <Codebook kBook, bool kRounds>
class QuantizedPanel {
 public:
  QuantizedPanel(const Packed& matrix, int64_t output)
      : words_(Panels<const float>(matrix.buffer, matrix.outputs, matrix.inputs / kPerWord)
                   .at(output, 0)),
        group_shift_(std::countr_zero(static_cast<uint32_t>(matrix.coding.group))),
        scales_(Panels<const Scale>(matrix.scales, matrix.outputs,
                                    ceil_div(matrix.inputs >> group_shift_, kPairedScales ? 2 : 1))
                    .at(output, 0)) {}

  int64_t width() const { return words_.stride; }

  // Calls emit(input, v, weights) for `kVectors` vectors from `column` on. `inputs` are whole pairs
  // of cells.
  template <int64_t kVectors, class Emit>
  HWY_INLINE void widen(Range inputs, int64_t column, const Emit& emit) const {
    const auto cell = [&](int64_t k, bool second, int64_t v, Vec codes, Vec scale) {
      decode_cell<kBook>(codes, second, [&](int i, Vec levels) {
        emit(k + i, v, kRounds ? round_finite_bfloat16(levels * scale) : levels * scale);
      });
    };
    for_cells<kVectors>(inputs, column, cell);
  }

  // Like widen(), but gives pairs of BF16 weights: emit(the first input, v, pairs). A vector has
  // its even outputs and then its odd ones, which interleave_halves() undoes.
  template <int64_t kVectors, class Emit>
  HWY_INLINE void pair_up(Range inputs, int64_t column, const Emit& emit) const {
    // round_to_pairs() joins neighbouring lanes, so an output is decoded in two of them: the first
    // holds its weight for input i + 1, and the second that for input i.
    const auto cell = [&](int64_t k, bool second, int64_t v, auto codes, Vec scale) {
      Vec even[kCellInputs];
      decode_cell<kBook>(spread_word(codes, false, Coding{kBook}.bits()), second,
                         [&](int i, Vec levels) { even[i] = levels * hn::DupEven(scale); });
      decode_cell<kBook>(spread_word(codes, true, Coding{kBook}.bits()), second,
                         [&](int i, auto levels) {
                           if (i % 2 == 0)
                             emit(k + i, v, round_to_pairs(even[i], levels * hn::DupOdd(scale)));
                         });
    };
    for_cells<kVectors>(inputs, column, cell);
  }

  // Whether the weights are moderate, whatever their codes. Levels that are not 0 lie in
  // [2^-9, 2^9) by size.
  HWY_INLINE bool is_moderate(Range inputs) const {
    auto fits = hn::FirstN(kFloats, kLanes);
    for (int64_t g = inputs.begin >> group_shift_; g << group_shift_ < inputs.end; ++g) {
      for (int64_t c = 0; c < width(); c += kLanes) {
        const Vec size = hn::Abs(scale_at(g, c));
        fits = hn::And(
            fits, hn::And(size <= all(0x1p47F), hn::Or(size >= all(0x1p-47F), size == zero())));
      }
    }
    return hn::AllTrue(kFloats, fits);
  }

 private:
  static constexpr int64_t kPerWord = Coding{kBook}.per_word();
  static constexpr int64_t kWordsAhead = 512;
  static constexpr int64_t kScaleRowsAhead = 2;
  static constexpr bool kPairedScales = kBook == Codebook::kE2m1;
  using Scale = std::conditional_t<kPairedScales, WeightPair, float>;

  // Calls body(the first input, whether it is a pair's second cell, v, words, scales). The vectors
  // take turns by cells, so that work on one overlaps the wait for another.
  template <int64_t kVectors, class Body>
  HWY_INLINE void for_cells(Range inputs, int64_t column, const Body& body) const {
    const float* words = words_.row(inputs.begin / kPerWord) + column;
    for (int64_t k = inputs.begin; k < inputs.end;) {
      const int64_t group = k >> group_shift_;
      Vec scales[kVectors];
      unrolled<1, kVectors>([&](int64_t, int64_t v) {
        scales[v] = scale_at(group, column + v * kLanes);
        __builtin_prefetch(scales_.row((group >> (kPairedScales ? 1 : 0)) + kScaleRowsAhead) +
                           column + v * kLanes);
      });
      const int64_t end = std::min(inputs.end, (group + 1) << group_shift_);
      do {
        unrolled<2, kVectors>([&](int64_t cell, int64_t v) {
          const float* own = words + cell * kCellInputs / kPerWord * words_.stride + v * kLanes;
          if ((cell == 0 || kPerWord == kCellInputs) && v * kLanes % kLineFloats == 0) {
            __builtin_prefetch(own + kWordsAhead, 0, 2);
          }
          body(k + cell * kCellInputs, cell == 1, v, load(own), scales[v]);
        });
        words += 2 * kCellInputs / kPerWord * words_.stride;
        k += 2 * kCellInputs;
      } while (k < end);
    }
  }

  HWY_INLINE Vec scale_at(int64_t group, int64_t column) const {
    if constexpr (kPairedScales) {
      return load(scales_.row(group >> 1) + column, (group & 1) != 0);
    } else {
      return load(scales_.row(group) + column);
    }
  }

  View<const float> words_;
  int group_shift_;
  View<const Scale> scales_;
};

// Calls body(panel) with the one that begins at `output`. With kAsPairs, it is for pair_up().
template <bool kAsPairs = false, class Body>
HWY_INLINE void with_quantized_panel(const Packed& matrix, int64_t output, const Body& body) {
  const bool rounds = !kAsPairs && matrix.format == WeightFormat::kBfloat16;
  switch (matrix.coding.codebook) {
    case Codebook::kE2m1:  // two bits times a power of two are a BF16 value already
      return body(QuantizedPanel<Codebook::kE2m1, false>(matrix, output));
    case Codebook::kE4m3:
      return rounds ? body(QuantizedPanel<Codebook::kE4m3, true>(matrix, output))
                    : body(QuantizedPanel<Codebook::kE4m3, false>(matrix, output));
    default:
      return rounds ? body(QuantizedPanel<Codebook::kNf4, true>(matrix, output))
                    : body(QuantizedPanel<Codebook::kNf4, false>(matrix, output));
  }
}

// Writes some inputs of a panel to `to`, as a panel of FP32 weights.
HWY_NOINLINE HWY_FLATTEN View<const float> dequantize_panel(const Packed& matrix, int64_t output,
                                                            Range inputs, float* to) {
  View<float> wide{to};
  with_quantized_panel(matrix, output, [&](const auto panel) {
    wide.stride = panel.width();
    for (int64_t c = 0; c < panel.width(); c += kLanes) {
      panel.template widen<1>(inputs, c, [&](int64_t k, int64_t, Vec weights) {
        store(weights, to + (k - inputs.begin) * panel.width() + c);
      });
    }
  });
  return {wide.data, wide.stride};
}

// Like dequantize_panel(), but gives pairs of BF16 weights, or nothing unless they are moderate.
// It is a template so that only a target with dot products compiles it.
template <class Pair = ModeratePair>
HWY_NOINLINE HWY_FLATTEN View<const Pair> dequantize_to_pairs(const Packed& matrix, int64_t output,
                                                              Range inputs, float* to) {
  View<const Pair> pairs;
  with_quantized_panel<true>(matrix, output, [&](const auto panel) {
    if (!panel.is_moderate(inputs)) return;
    pairs = {reinterpret_cast<const Pair*>(to), panel.width()};
    for (int64_t c = 0; c < panel.width(); c += kLanes) {
      panel.template pair_up<1>(inputs, c, [&](int64_t k, int64_t, Vec weights) {
        store(interleave_halves(weights), to + ((k - inputs.begin) >> 1) * panel.width() + c);
      });
    }
  });
  return pairs;
}

// A single row uses each weight once, so it goes from the codes to its sum in registers. The panel
// at `output` is a whole one. With kAsPairs, x is of moderate pairs, and unless the weights are
// moderate too this does nothing and returns false.
template <bool kAsPairs>
HWY_NOINLINE HWY_FLATTEN bool quantized_row_product(const Product& p, const float* x, float* y,
                                                    int64_t output, Precision precision) {
  const int64_t inputs = p.weight->inputs;
  Vec totals[kTileVectors];
  for (Vec& total : totals) total = all(-0.0F);
  bool done = true;
  with_quantized_panel<kAsPairs>(*p.weight, output, [&](const auto panel) {
    for (int64_t first = 0; done && first < inputs; first += kChainLength) {
      Vec chains[kTileVectors];
      unrolled<1, kTileVectors>([&](int64_t, int64_t v) { chains[v] = zero(); });
      const Range chain{first, std::min(inputs, first + kChainLength)};
      if constexpr (kAsPairs) {
        panel.template pair_up<kTileVectors>(chain, 0, [&](int64_t k, int64_t v, Vec weights) {
          chains[v] = dot_pairs(all(x[k >> 1]), weights, chains[v]);
        });
        done = panel.is_moderate(chain);
      } else {
        panel.template widen<kTileVectors>(chain, 0, [&](int64_t k, int64_t v, Vec weights) {
          chains[v] = fma(all(x[k]), weights, chains[v]);
        });
      }
      unrolled<1, kTileVectors>([&](int64_t, int64_t v) { totals[v] += chains[v]; });
    }
  });
  for (int64_t v = 0; done && v < kTileVectors; ++v) {
    const int64_t c = output + v * kLanes;
    const Vec total = kAsPairs ? interleave_halves(totals[v]) : totals[v];
    store(rounded(p.bias ? load(p.bias.data() + c) + total : total, precision), y + c);
  }
  return done;
}
