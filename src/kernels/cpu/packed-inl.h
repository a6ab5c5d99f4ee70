// The layout of packed weights.

static_assert(Packing::kRowStep % kTileCols == 0);

// A packed matrix is a row of panels. A panel holds kTileCols outputs as [words][outputs], so a
// tile reads it front to back; the last one is narrower, and padded to whole vectors. A word has 32
// bits: an FP32 weight, a WeightPair of BF16 ones, or the codes of several inputs.
template <class Word>
class Panels {
 public:
  static_assert(sizeof(Word) == sizeof(float));

  explicit Panels(const Packed& matrix)
      : Panels(matrix.buffer, matrix.outputs, ceil_div(matrix.inputs, per_word(matrix))) {}
  Panels(const Buffer& buffer, int64_t outputs, int64_t words)
      : data_(reinterpret_cast<Word*>(buffer.get())), outputs_(outputs), words_(words) {}

  static int64_t per_word(const Packed& matrix) {
    if (matrix.coding) return matrix.coding.per_word();
    return matrix.format == WeightFormat::kFloat32 ? 1 : 2;
  }

  // The panel that begins at `output`, from row `word` on.
  HWY_INLINE View<Word> at(int64_t output, int64_t word) const {
    const int64_t width = std::min(kTileCols, round_up(outputs_ - output, kLanes));
    return {data_ + output * words_ + word * width, width};
  }

  // Of the panels for these outputs.
  std::span<const std::byte> bytes(Range outputs) const {
    return std::as_bytes(
        std::span(at(outputs.begin, 0).data, round_up(outputs.size(), kLanes) * words_));
  }

 private:
  Word* data_;
  int64_t outputs_;
  int64_t words_;
};

// On a device that uses dot products, the panels of a BF16 matrix are followed by a byte for each:
// whether it is moderate.
HWY_INLINE bool& moderate_flag(const Packed& matrix, int64_t output) {
  const int64_t bytes = std::ssize(Panels<WeightPair>(matrix).bytes({0, matrix.outputs}));
  return reinterpret_cast<bool*>(matrix.buffer.get() + bytes)[output / kTileCols];
}

// Rounds the panel's rows a stretch at a time, and turns their pairs as if they were FP32 values.
void pack_pairs(View<float> from, int64_t outputs, int64_t inputs, View<float> panel,
                Scratch& scratch) {
  constexpr int64_t kStretch = 256;
  const View<float> pairs{scratch.floats(kTileCols * kStretch / 2), kStretch / 2};
  for (int64_t first = 0; first < inputs; first += kStretch) {
    const int64_t count = std::min(kStretch, inputs - first);
    for (int64_t r = 0; r < outputs; ++r) {
      map_two_vectors(from.row(r) + first, count, pairs.row(r), [](Vec low, Vec high) {
        return to_pairs(round_bfloat16(low), round_bfloat16(high));
      });
    }
    transpose(pairs, outputs, ceil_div(count, 2), panel.at(first / 2, 0));
  }
}

int64_t CpuDevice::packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const {
  const int64_t words = format == WeightFormat::kFloat32 ? inputs : ceil_div(inputs, 2);
  return round_up(outputs, kLanes) * words * 4 +
         (allows_dots(format) ? ceil_div(outputs, kTileCols) : 0);
}

void CpuDevice::pack(std::span<const Packing> packings) {
  std::vector<ProductSize> sizes;
  for (const Packing& packing : packings)
    sizes.push_back({1, packing.source.rows(), packing.target.inputs});
  for_blocks(sizes, 1, 1, [&](const OutputBlock& block, const OutputBlock*, Scratch& scratch) {
    const auto& [source, target, first_row] = packings[block.product];
    for (int64_t n = block.cols.begin; n < block.cols.end; n += kTileCols) {
      const int64_t outputs = std::min(kTileCols, block.cols.end - n);
      const View<float> panel = Panels<float>(target).at(first_row + n, 0);
      target.format == WeightFormat::kFloat32
          ? transpose(view(source).at(n, 0), outputs, target.inputs, panel)
          : pack_pairs(view(source).at(n, 0), outputs, target.inputs, panel, scratch);
      if (allows_dots(target.format)) {
        moderate_flag(target, first_row + n) =
            are_moderate(panel.data, panel.stride * ceil_div(target.inputs, 2));
      }
    }
  });
}

void CpuDevice::lookup(const Packed& table, Indices rows, const Tensor& out) {
  for_rows(out.rows(), 16 * table.inputs, [&](int64_t r) {
    const int64_t lane = rows[r] % kTileCols;
    const View<const float> panel = Panels<const float>(table).at(rows[r] - lane, 0).at(0, lane);
    for (int64_t k = 0; k < table.inputs; ++k) {
      if (table.format == WeightFormat::kFloat32) {
        out.row(r)[k] = *panel.row(k);
      } else {
        const auto pair = std::bit_cast<WeightPair>(*panel.row(k / 2));
        out.row(r)[k] = scalar::widen(k % 2 == 0 ? pair.even : pair.odd);
      }
    }
  });
}
