// Products that read BF16 or quantised weights in the order of memory, a chain of one panel at a
// time, and use it for all their rows. That suits few rows, as in decoding, whose time goes on
// reading the weights. It also suits dot products, which take BF16 weights as they are stored.

// The weights that a thread will need after those it is working on.
struct Upcoming {
  const Packed* matrix = nullptr;
  Range outputs;
  Range inputs;
};

class StreamedProduct {
 public:
  StreamedProduct(const Product& product, const OutputBlock& block, const Upcoming& next,
                  Precision precision, Scratch& scratch)
      : p_(product),
        weight_(*product.weight),
        block_(block),
        precision_(precision),
        scratch_(scratch),
        strips_(ceil_div(block.rows.size(), kTileRows)),
        least_height_(block.rows.size() / strips_),
        taller_strips_(block.rows.size() % strips_),
        own_(Panels<const float>(weight_).bytes(block.cols)),
        then_(next.matrix != nullptr ? Panels<const float>(*next.matrix).bytes(next.outputs).data()
                                     : nullptr) {}

  // Uses dot products if it is given `narrowed`, wherever the operands are moderate.
  void run(NarrowedRows* narrowed) {
    const int64_t rows = block_.rows.size();
    const int64_t slab = NarrowedRows::kCapacity / rows / kChainLength * kChainLength;
    for (int64_t i = 0; i * slab < weight_.inputs; ++i) {
      inputs_ = piece(i, slab, weight_.inputs);
      x_ = {p_.x.row(block_.rows.begin) + inputs_.begin, p_.x.cols()};
      if (narrowed != nullptr) x_pairs_ = narrowed->of(x_, rows, inputs_.size());
      for (int64_t c = block_.cols.begin; c < block_.cols.end; c += kTileCols) {
        const bool one_whole_row = rows == 1 && inputs_.size() == weight_.inputs && !p_.adds;
        if (weight_.coding && one_whole_row && c + kTileCols <= block_.cols.end) {
          quantized_row(c);
          continue;
        }
        for (int64_t k = inputs_.begin; k < inputs_.end; k += kChainLength) {
          const Range chain = Range{k, k + kChainLength}.within(inputs_);
          weight_.coding ? quantized_chain(c, chain) : plain_chain(c, chain);
        }
      }
    }
  }

 private:
  // How far ahead of the reading it fetches: one chain of a panel.
  static constexpr int64_t kDistance = kChainLength / 2 * kTileCols * sizeof(WeightPair);

  void quantized_row(int64_t output) const {
    float* y = p_.y.row(block_.rows.begin);
    if constexpr (kHasDotProduct) {
      if (x_pairs_.data != nullptr &&
          quantized_row_product<true>(p_, x_pairs_.data, y, output, precision_)) {
        return;
      }
    }
    quantized_row_product<false>(p_, x_.data, y, output, precision_);
  }

  void quantized_chain(int64_t output, Range chain) const {
    float* room = scratch_.floats(kChainLength * kTileCols);
    if constexpr (kHasDotProduct) {
      if (x_pairs_.data != nullptr) {
        const View<const ModeratePair> pairs = dequantize_to_pairs(weight_, output, chain, room);
        if (pairs.data != nullptr) return multiply(pairs, output, chain);
      }
    }
    multiply(dequantize_panel(weight_, output, chain, room), output, chain);
  }

  void plain_chain(int64_t output, Range chain) const {
    if constexpr (kHasDotProduct) {
      if (x_pairs_.data != nullptr && moderate_flag(weight_, output)) {
        return multiply(Panels<const ModeratePair>(weight_).at(output, chain.begin / 2), output,
                        chain);
      }
    }
    multiply(Panels<const WeightPair>(weight_).at(output, chain.begin / 2), output, chain);
  }

  // What to fetch while these bytes of the block's weights are read. The next block's follow them.
  const std::byte* ahead_of(int64_t read) const {
    const int64_t beyond = read + kDistance - std::ssize(own_);
    return beyond >= 0 && then_ != nullptr ? then_ + beyond : own_.data() + read + kDistance;
  }

  template <class B>
  void multiply(View<const B> weights, int64_t output, Range chain) const {
    constexpr bool kDots = std::is_same_v<B, ModeratePair>;
    const int64_t words = ceil_div(chain.size(), 2);
    const int64_t skipped = chain.begin - inputs_.begin;
    const View<float> x = kDots ? x_pairs_.at(0, skipped / 2) : x_.at(0, skipped);
    const View<float> y = view(p_.y).at(block_.rows.begin, output);
    const bool last = chain.end == weight_.inputs;
    Tile<B> tile{.a_row = x.stride,
                 .b = weights,
                 .depth = kDots ? words : chain.size(),
                 .first = y,
                 .second = last ? View<float>{p_.bias.data(), 0}.at(0, output) : View<float>{},
                 .base = y,
                 .out = y,
                 .precision = last ? precision_ : Precision::kFloat32};
    int64_t read = 0;
    if (!weight_.coding) {
      // The strips share the fetching.
      read = reinterpret_cast<const std::byte*>(weights.data) - own_.data();
      tile.ahead_step = ceil_div(weights.stride * int64_t{sizeof(B)}, strips_);
    }
    for (int64_t strip = 0, r = 0; strip < strips_; ++strip) {
      const int64_t height = least_height_ + (strip < taller_strips_ ? 1 : 0);
      tile.a = x.row(r);
      tile.out.data = y.row(r);
      tile.first.data = chain.begin > 0 ? tile.out.data : nullptr;
      tile.base.data = p_.adds ? tile.out.data : nullptr;
      tile.ahead = ahead_of(read + strip * words * tile.ahead_step);
      run_tile(tile, height, std::min(kTileCols, block_.cols.end - output));
      r += height;
    }
  }

  const Product& p_;
  const Packed& weight_;
  const OutputBlock& block_;
  Precision precision_;
  Scratch& scratch_;
  // The rows are cut into strips whose heights differ by at most 1.
  int64_t strips_;
  int64_t least_height_;
  int64_t taller_strips_;
  std::span<const std::byte> own_;
  const std::byte* then_;
  // The inputs in hand, which are all of them unless x is too large to narrow at once.
  Range inputs_;
  View<float> x_;
  View<float> x_pairs_;  // absent if dot products cannot be used
};
