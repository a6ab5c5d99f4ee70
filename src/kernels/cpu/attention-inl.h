// Attention over paged keys. The query heads that share a KV head are stacked as the rows of small
// matmuls against each page.

// Query rows whose scores are held at once, each as long as its sequence.
constexpr int64_t kScoreRows = 48;

// Stacked row i of a tile is head i % group of its KV head, at the tile's row i / group.
struct Stack {
  const Attention& attention;
  const QueryTile& tile;
  int64_t kv_head;
  int64_t group = attention.cache.shape.group();
  int64_t width = attention.cache.shape.head_dim;

  HWY_INLINE int64_t size() const { return tile.rows.size() * group; }
  HWY_INLINE Range visible(int64_t i) const { return attention.visible(tile.position + i / group); }
  HWY_INLINE Range visible(Range rows) const {
    return {visible(rows.begin).begin, visible(rows.end - 1).end};
  }
  // Row i's `per_head` numbers in a tensor with a row per token.
  HWY_INLINE float* in(const Tensor& tensor, int64_t i, int64_t per_head) const {
    return tensor.row(tile.rows.begin + i / group) + (kv_head * group + i % group) * per_head;
  }
  HWY_INLINE float* in(const Tensor& tensor, int64_t i) const { return in(tensor, i, width); }
  // T is the type of the cache's elements.
  template <class T>
  HWY_INLINE View<const T> keys(int64_t page) const {
    return {attention.cache.keys<T>(tile.pages[page], kv_head), kPageSize};
  }
  template <class T>
  HWY_INLINE View<const T> values(int64_t page) const {
    return {attention.cache.values<T>(tile.pages[page], kv_head), width};
  }

  // Copies rows out of a tensor like q, padded with zeros to whole vectors.
  HWY_INLINE void gather(const Tensor& tensor, Range rows, View<float> to,
                         Precision precision = Precision::kFloat32) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      const float* from = in(tensor, rows.begin + i);
      for_vectors({0, width}, [&](int64_t c, int64_t n) {
        store(rounded(load(from + c, n), precision), to.row(i) + c);
      });
    }
  }
};

// The part of `positions` that lies in a page, counted from the page's start.
HWY_INLINE Range on_page(Range positions, int64_t page) {
  return positions.shifted(-page * kPageSize).within({0, kPageSize});
}

HWY_INLINE Range pages_of(Range positions) {
  return {positions.begin / kPageSize, ceil_div(positions.end, kPageSize)};
}

HWY_INLINE Range widened(Range range, int64_t step) {
  return {range.begin / step * step, round_up(range.end, step)};
}

// A page's keys or values, which are `size` elements, in FP32: in place, or else in `spare`.
template <class T>
HWY_INLINE View<const float> as_floats(View<const T> page, int64_t size, float* spare) {
  if constexpr (std::is_same_v<T, float>) {
    return page;
  } else {
    copy_floats(page.data, size, spare);
    return {spare, page.stride};
  }
}

// Has a product of one strip fetch as much of `upcoming`, if there is one, as it reads of its b.
template <class B>
HWY_INLINE Tile<B> fetching(Tile<B> tile, const B* upcoming) {
  tile.ahead = reinterpret_cast<const std::byte*>(upcoming);
  tile.ahead_step = upcoming != nullptr ? kTileCols * sizeof(B) : 0;
  return tile;
}

// out[r][j] = <left[r], column j of right> for the keys j of one page.
template <class B>
HWY_INLINE void dot_with_page(Arithmetic arithmetic, View<float> left, int64_t rows, int64_t width,
                              View<const B> right, Range keys, View<float> out,
                              const B* upcoming = nullptr) {
  // Whole vectors are faster, but unwritten keys would send the emulation down its slow path.
  const Range cols = arithmetic == Arithmetic::kPortable ? widened(keys, kLanes) : keys;
  multiply(fetching<B>({.a = left.data,
                        .a_row = left.stride,
                        .b = right.at(0, cols.begin),
                        .depth = width,
                        .out = out.at(0, cols.begin),
                        .arithmetic = arithmetic},
                       upcoming),
           rows, cols.size());
}

// Scores of some queries by BF16 dot products, for the pages where both sides are moderate.
class DotScores {
 public:
  DotScores(bool allowed, View<float> q, int64_t rows, int64_t width, Scratch& scratch)
      : rows_(rows), words_(width / 2) {
    if (!allowed || width % 2 != 0) return;
    const int64_t stride = round_up(words_, kLanes);
    keys_ = scratch.narrowed.floats(words_ * kPageSize + rows * stride);
    q_ = {keys_ + words_ * kPageSize, stride};
    if (!narrow_rows(q, rows, width, q_)) q_ = {};
  }

  // As dot_with_page(), or else nothing and false.
  template <class T>
  HWY_INLINE bool write(View<const T> page, Range keys, View<float> out) const {
    if constexpr (kHasDotProduct && std::is_same_v<T, uint16_t>) {
      if (q_.data == nullptr || !pair_up(page, keys)) return false;
      const View<const ModeratePair> pairs{reinterpret_cast<ModeratePair*>(keys_), kPageSize};
      dot_with_page(Arithmetic::kPortable, q_, rows_, words_, pairs, keys, out);
      return true;
    }
    return false;
  }

 private:
  // The page's other columns may never have been written, so they become 0.
  HWY_INLINE bool pair_up(View<const uint16_t> page, Range keys) const {
    ModerateCheck check;
    for (int64_t j = widened(keys, kLanes).begin; j < keys.end; j += kLanes) {
      const auto wanted = hn::AndNot(hn::FirstN(kFloats, std::max<int64_t>(keys.begin - j, 0)),
                                     hn::FirstN(kFloats, keys.end - j));
      for (int64_t word = 0; word < words_; ++word) {
        const auto odd = hn::PromoteTo(kWords, hn::LoadU(kHalves, page.row(2 * word + 1) + j));
        const Vec pairs = hn::IfThenElseZero(
            wanted, hn::Or(load(page.row(2 * word) + j), hn::BitCast(kFloats, odd)));
        check.add(pairs);
        store(pairs, keys_ + word * kPageSize + j);
      }
    }
    return check.passed();
  }

  int64_t rows_;
  int64_t words_;
  View<float> q_;
  float* keys_ = nullptr;  // [words, kPageSize]
};

// Turns one row of raw scores into exp(score - maximum). `scores` holds positions from `base`.
HWY_INLINE void softmax_row(float* scores, int64_t base, Range visible, float scale,
                            float* statistics) {
  const Range padded = widened(visible, kRowLanes);
  std::fill(scores + (padded.begin - base), scores + (visible.begin - base), -math::kInfinity);
  std::fill(scores + (visible.end - base), scores + (padded.end - base), -math::kInfinity);
  // The scale is positive, so scaling keeps the order.
  const float maximum = row_max(scores + (padded.begin - base), padded.size()) * scale + 0.0F;
  statistics[0] = maximum;
  statistics[1] = scalar::inverse(row_sum(padded, [&](int64_t j, int64_t) {
    const Vec weight = exp(load(scores + (j - base)) * all(scale) - all(maximum));
    store(weight, scores + (j - base));
    return weight;
  }));
}

template <class T>
void attend_rows(const Stack& stack, Range rows, Precision precision, Arithmetic arithmetic,
                 bool dots_allowed, Scratch& scratch) {
  const Attention& attention = stack.attention;
  const Range visible = stack.visible(rows);
  const Range pages = pages_of(visible);
  const int64_t base = pages.begin * kPageSize;
  const int64_t padded = round_up(stack.width, kLanes);
  const int64_t length = pages.size() * kPageSize + kRowLanes;  // no power of two, for the cache
  const View<float> scores{
      scratch.floats(rows.size() * (length + 2 * padded) + (kPageSize + 1) * padded), length};
  const View<float> q{scores.row(rows.size()), padded};
  const View<float> y{q.row(rows.size()), padded};
  // With few rows, as in decoding, the time goes on waiting for pages, so each product fetches the
  // next one's. Many rows widen a page once for all.
  const auto with_page = [&](View<const T> page, const T* upcoming, const auto& multiply_by) {
    if (rows.size() > kTileRows) {
      multiply_by(as_floats(page, kPageSize * stack.width, y.row(rows.size())),
                  static_cast<const float*>(nullptr));
      return;
    }
    // An FP32 tile fetches only one line for each of its rows.
    if (std::is_same_v<T, float> && kTileCols > kLineFloats && upcoming != nullptr) {
      prefetch_rows<T>({upcoming, 0}, 1, kPageSize * stack.width);
    }
    multiply_by(page, upcoming);
  };

  stack.gather(attention.q, rows, q);
  prefetch_rows(stack.keys<T>(pages.begin), stack.width, kPageSize);
  // Pairing a page's keys pays only if several tiles read them.
  const DotScores by_dots(dots_allowed && rows.size() > kTileRows, q, rows.size(), stack.width,
                          scratch);
  for (int64_t page = pages.begin; page < pages.end; ++page) {
    const View<float> out = scores.at(0, page * kPageSize - base);
    if (by_dots.write(stack.keys<T>(page), on_page(visible, page), out)) continue;
    const View<const T> next =
        page + 1 < pages.end ? stack.keys<T>(page + 1) : stack.values<T>(pages.begin);
    with_page(stack.keys<T>(page), next.data, [&]<class B>(View<const B> keys, const B* upcoming) {
      dot_with_page(arithmetic, q, rows.size(), stack.width, keys, on_page(visible, page), out,
                    upcoming);
    });
  }
  std::array<Range, kScoreRows> seen;
  for (int64_t i = 0; i < rows.size(); ++i) {
    seen[i] = stack.visible(rows.begin + i);
    softmax_row(scores.row(i), base, seen[i], attention.scale,
                stack.in(attention.softmax, rows.begin + i, 2));
  }
  std::fill_n(y.data, rows.size() * padded, 0.0F);
  for (int64_t page = pages.begin; page < pages.end; ++page) {
    const T* next = page + 1 < pages.end ? stack.values<T>(page + 1).data : nullptr;
    with_page(stack.values<T>(page), next, [&]<class B>(View<const B> values, const B* upcoming) {
      const Tile<B> product{.a = scores.data + (page * kPageSize - base),
                            .a_row = length,
                            .b = values,
                            .out = y,
                            .arithmetic = arithmetic};
      add_masked_product(fetching(product, upcoming), rows.size(), stack.width,
                         [&](int64_t i) { return on_page(seen[i], page); });
    });
  }
  for (int64_t i = 0; i < rows.size(); ++i) {
    scale_floats(stack.in(attention.softmax, rows.begin + i, 2)[1], y.row(i), stack.width,
                 stack.in(attention.y, rows.begin + i), precision);
  }
}

// In elements, for deciding whether threads pay.
int64_t attention_work(const Attention& attention) {
  int64_t pairs = 0;
  for (const QueryTile& tile : attention.tiles) {
    pairs += tile.rows.size() * (attention.visible(tile.position).size() + kRowLanes);
  }
  return pairs * attention.q.cols() / 4;
}

void CpuDevice::store_kv(const Tensor& k, const Tensor& v, std::span<const KvSlot> slots,
                         const KvCache& cache) {
  const int64_t width = cache.shape.head_dim;
  const int64_t count = std::ssize(slots);
  with_element(cache.pages.dtype(), [&]<class T>(T) {
    // Each element of a key goes to another cache line.
    for_rows(cache.shape.kv_heads * count, 64 * width, [&](int64_t item) {
      const int64_t head = item / count;
      const KvSlot slot = slots[item % count];
      const float* key = k.row(slot.row) + head * width;
      T* column = cache.keys<T>(slot.page, head) + slot.offset;
      for (int64_t c = 0; c < width; ++c) scalar::put(key[c], column[c * kPageSize]);
      copy_floats(v.row(slot.row) + head * width, width,
                  cache.values<T>(slot.page, head) + slot.offset * width);
    });
  });
}

void CpuDevice::attend(const Attention& attention, Precision precision) {
  ZD_CHECK(attention.scale > 0);
  const int64_t tiles = std::ssize(attention.tiles);
  const bool narrow = attention.cache.pages.dtype() == DType::kBfloat16;
  const auto attend_piece = narrow ? attend_rows<uint16_t> : attend_rows<float>;
  // Neighbouring tasks share a KV head and, within a group, the prompt's pages.
  for_tasks(tiles * attention.cache.shape.kv_heads, attention_work(attention),
            [&](int64_t task, Scratch& scratch) {
              const Stack stack{attention, attention.tiles[task % tiles], task / tiles};
              for (int64_t i = 0; i * kScoreRows < stack.size(); ++i) {
                attend_piece(stack, piece(i, kScoreRows, stack.size()), precision, arithmetic(),
                             allows_dots(attention.cache), scratch);
              }
            });
}
