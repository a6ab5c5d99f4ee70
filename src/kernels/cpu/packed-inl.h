// The layout of packed weights.

static_assert(Packing::kRowStep % kTileCols == 0);

// A packed matrix is a row of panels. A panel holds kTileCols outputs as [inputs][outputs], so a
// tile reads it front to back; the last one is narrower, and padded to whole vectors.
template <class B>
class Panels {
 public:
  explicit Panels(const Packed& matrix) : Panels(matrix.buffer, matrix.outputs, matrix.inputs) {}
  Panels(const Buffer& buffer, int64_t outputs, int64_t inputs)
      : data_(reinterpret_cast<B*>(buffer.get())), outputs_(outputs), inputs_(inputs) {}

  // The panel that begins at `output`, from row `input` on.
  HWY_INLINE View<B> at(int64_t output, int64_t input) const {
    const int64_t width = std::min(kTileCols, round_up(outputs_ - output, kLanes));
    return {data_ + output * inputs_ + input * width, width};
  }

 private:
  B* data_;
  int64_t outputs_;
  int64_t inputs_;
};

// Calls body(B{}) with a plain matrix's element type.
template <class Body>
HWY_INLINE void with_weight_element(const Packed& matrix, const Body& body) {
  if (matrix.format == WeightFormat::kFloat32) {
    body(float{});
  } else {
    body(uint16_t{});
  }
}

int64_t CpuDevice::packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const {
  return round_up(outputs, kLanes) * inputs * (format == WeightFormat::kFloat32 ? 4 : 2);
}

void CpuDevice::pack(std::span<const Packing> packings) {
  std::vector<ProductSize> sizes;
  for (const Packing& packing : packings) {
    sizes.push_back({1, packing.source.rows(), packing.target.inputs});
  }
  for_blocks(sizes, 1, 1, [&](const OutputBlock& block, const OutputBlock*, Scratch&) {
    const Packing& packing = packings[block.product];
    with_weight_element(packing.target, [&]<class B>(B) {
      for (int64_t n = block.cols.begin; n < block.cols.end; n += kTileCols) {
        transpose(view(packing.source).at(n, 0), std::min(kTileCols, block.cols.end - n),
                  packing.target.inputs, Panels<B>{packing.target}.at(packing.first_row + n, 0));
      }
    });
  });
}

void CpuDevice::lookup(const Packed& table, Indices rows, const Tensor& out) {
  with_weight_element(table, [&]<class B>(B) {
    for_rows(out.rows(), 16 * table.inputs, [&](int64_t r) {
      const int64_t lane = rows[r] % kTileCols;
      const View<const B> panel = Panels<const B>{table}.at(rows[r] - lane, 0);
      for (int64_t k = 0; k < table.inputs; ++k) {
        out.row(r)[k] = scalar::widen(panel.row(k)[lane]);
      }
    });
  });
}
