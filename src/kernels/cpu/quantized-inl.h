// Widening quantised weights. A lane holds one output's word of codes, so a vector of words gives
// that many outputs' weights for several inputs in turn.

constexpr int64_t kCellInputs = Coding::kLeastPackedGroup;

constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr hn::ScalableTag<uint16_t> kPairs;

// Byte `index` of each of the 16 levels: a table for a byte shuffle.
constexpr std::array<uint8_t, 16> level_bytes(Codebook codebook, int index) {
  std::array<uint8_t, 16> bytes{};
  for (size_t code = 0; code < bytes.size(); ++code) {
    bytes[code] = std::bit_cast<uint32_t>(kLevels.of(codebook)[code]) >> 8 * index & 0xFF;
  }
  return bytes;
}

// Calls emit(i, levels) for each of a cell's inputs, in order.
template <Codebook kBook, class Emit>
HWY_INLINE void decode_cell(View<const float> words, const Emit& emit) {
  if constexpr (kBook == Codebook::kE4m3) {
#pragma GCC unroll 8
    for (int i = 0; i < kCellInputs; ++i) {
      const auto top =
          hn::ShiftLeftSame(hn::BitCast(kWords, load(words.row(i / 4))), 24 - i % 4 * 8);
      const auto fields = hn::And(hn::ShiftRight<4>(top), hn::Set(kWords, 0x07F00000U));
      const Vec normal = hn::BitCast(kFloats, fields + hn::Set(kWords, 120U << 23));
      // An exponent of 0 has no leading one, and then the second is both right and smaller.
      emit(i, hn::CopySignToAbs(hn::Min(normal, fma(normal, all(2.0F), all(-0x1p-6F))),
                                hn::BitCast(kFloats, top)));
    }
  } else {
    static constexpr std::array kTables = {level_bytes(kBook, 0), level_bytes(kBook, 1),
                                           level_bytes(kBook, 2), level_bytes(kBook, 3)};
    // Interleaving sends a block's bytes 4q to 4q + 3 to vector q, so byte q of each word goes
    // there.
    static constexpr std::array<uint8_t, 16> kTurn = {0, 4, 8,  12, 1, 5, 9,  13,
                                                      2, 6, 10, 14, 3, 7, 11, 15};
    const auto pairs = hn::TableLookupBytes(hn::BitCast(kBytes, load(words.data)),
                                            hn::LoadDup128(kBytes, kTurn.data()));
    const auto mask = hn::Set(kBytes, 15);
    const decltype(pairs) codes[2] = {
        hn::And(pairs, mask),
        hn::And(hn::BitCast(kBytes, hn::ShiftRight<4>(hn::BitCast(kPairs, pairs))), mask)};
#pragma GCC unroll 8
    for (int i = 0; i < kCellInputs; ++i) {
      const auto interleave = [](auto tag, bool upper, auto low, auto high) {
        return upper ? hn::InterleaveUpper(tag, low, high) : hn::InterleaveLower(tag, low, high);
      };
      const auto half = [&](int first) {
        if (kBook == Codebook::kE2m1 && first == 0) return hn::Zero(kPairs);
        const auto byte = [&](int index) {
          return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTables[index].data()), codes[i % 2]);
        };
        return hn::BitCast(kPairs, interleave(kBytes, i >= 4, byte(first), byte(first + 1)));
      };
      emit(i, hn::BitCast(kFloats, interleave(kPairs, i / 2 % 2 != 0, half(0), half(2))));
    }
  }
}

// One panel of a quantised matrix. `kRounds` is whether its weights need rounding to BF16.
template <Codebook kBook, bool kRounds>
class QuantizedPanel {
 public:
  QuantizedPanel(const Packed& matrix, int64_t output)
      : words_(Panels<const float>(matrix.buffer, matrix.outputs, matrix.inputs / kPerWord).at(output, 0)),
        group_shift_(std::countr_zero(static_cast<uint32_t>(matrix.coding.group))),
        scales_(Panels<const Scale>(matrix.scales, matrix.outputs,
                                    ceil_div(matrix.inputs >> group_shift_, kPairedScales ? 2 : 1)).at(output, 0)) {}

  int64_t width() const { return words_.stride; }

  // Calls emit(i, weights) for the cell that begins at `input`, with a vector from `column` on.
  template <class Emit>
  HWY_INLINE void widen_cell(int64_t input, int64_t column, const Emit& emit) const {
    const int64_t group = input >> group_shift_;
    Vec scale;
    if constexpr (kPairedScales) {
      scale = load(scales_.row(group >> 1) + column, (group & 1) != 0);
    } else {
      scale = load(scales_.row(group) + column);
    }
    const float* words = words_.row(input >> std::countr_zero<uint32_t>(kPerWord)) + column;
    __builtin_prefetch(words + kCodesAhead, 0, 2);
    decode_cell<kBook>({words, words_.stride},
                       [&](int i, Vec levels) {
                         emit(i, kRounds ? round_finite_bfloat16(levels * scale) : levels * scale);
                       });
  }

 private:
  static constexpr int64_t kPerWord = Coding{kBook}.per_word();
  static constexpr int64_t kCodesAhead = 512;  // in words
  static constexpr bool kPairedScales = kBook == Codebook::kE2m1;
  using Scale = std::conditional_t<kPairedScales, WeightPair, float>;

  View<const float> words_;
  int group_shift_;
  View<const Scale> scales_;
};

// Calls body(panel) with the one that begins at `output`.
template <class Body>
HWY_INLINE void with_quantized_panel(const Packed& matrix, int64_t output, const Body& body) {
  const bool rounds = matrix.format == WeightFormat::kBfloat16;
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

// Writes some whole cells of a panel to `to`, as a panel of FP32 weights.
HWY_NOINLINE HWY_FLATTEN View<const float> dequantize_panel(const Packed& matrix, int64_t output,
                                                            Range inputs, float* to) {
  View<float> wide{to};
  with_quantized_panel(matrix, output, [&](const auto panel) {
    wide.stride = panel.width();
    for (int64_t k = inputs.begin; k < inputs.end; k += kCellInputs) {
      for (int64_t c = 0; c < panel.width(); c += kLanes) {
        float* cell = to + (k - inputs.begin) * panel.width() + c;
        panel.widen_cell(k, c,
                         [&](int i, Vec weights) { store(weights, cell + i * panel.width()); });
      }
    }
  });
  return {wide.data, wide.stride};
}

// A single row uses each weight once, so it goes from the codes to its sum in registers. The panel
// at `output` is a whole one.
HWY_NOINLINE HWY_FLATTEN void quantized_row_product(const Product& p, int64_t row, int64_t output,
                                                    Precision precision) {
  const float* x = p.x.row(row);
  const int64_t inputs = p.weight->inputs;
  Vec totals[kTileVectors];
  for (Vec& total : totals) total = all(-0.0F);
  with_quantized_panel(*p.weight, output, [&](const auto panel) {
    for (int64_t first = 0; first < inputs; first += kChainLength) {
      Vec chains[kTileVectors];
      unrolled<1, kTileVectors>([&](int64_t, int64_t v) { chains[v] = zero(); });
      for (int64_t k = first; k < std::min(inputs, first + kChainLength); k += kCellInputs) {
        unrolled<1, kTileVectors>([&](int64_t, int64_t v) {
          panel.widen_cell(k, v * kLanes, [&](int i, Vec weights) {
            chains[v] = fma(all(x[k + i]), weights, chains[v]);
          });
        });
      }
      unrolled<1, kTileVectors>([&](int64_t, int64_t v) { totals[v] += chains[v]; });
    }
  });
  for (int64_t v = 0; v < kTileVectors; ++v) {
    const int64_t c = output + v * kLanes;
    store(rounded(p.bias ? load(p.bias.data() + c) + totals[v] : totals[v], precision),
          p.y.row(row) + c);
  }
}
