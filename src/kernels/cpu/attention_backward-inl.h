// Attention's backward pass recomputes probabilities a page at a time.

// T is the type of the cache's elements.
template <class T>
class AttentionBackward {
 public:
  AttentionBackward(const Attention& attention, const AttentionGradients& grads,
                    Arithmetic arithmetic, bool dots_allowed, Scratch& scratch)
      : attention_(attention),
        grads_(grads),
        arithmetic_(arithmetic),
        dots_allowed_(dots_allowed),
        scratch_(scratch),
        width_(attention.cache.shape.head_dim),
        padded_(round_up(width_, kLanes)) {
    const int64_t rows = kQueryTile * attention.cache.shape.group();
    q_ = {scratch.floats(rows * (3 * padded_ + 2 * kPageSize + 3) + 3 * kPageSize * padded_),
          padded_};
    dy_ = {q_.row(rows), padded_};
    dq_ = {dy_.row(rows), padded_};
    p_ = {dq_.row(rows), kPageSize};
    ds_ = {p_.row(rows), kPageSize};
    turned_values_ = {ds_.row(rows), kPageSize};
    turned_keys_ = {turned_values_.row(padded_), padded_};
    wide_keys_ = turned_keys_.row(kPageSize);
    statistics_ = {wide_keys_ + kPageSize * padded_, 3};
  }

  // Tiles go last first, as a key's gradient needs, and a tile's pages in order, as a query's does.
  void run(const AttentionTask& task, int64_t kv_head) {
    for (int64_t t = task.tiles.end - 1; t >= task.tiles.begin; --t) {
      const Stack stack{attention_, attention_.tiles[t], kv_head};
      Range keys = stack.visible({0, stack.size()});
      if (!task.queries)
        keys = keys.within({task.spans.front().positions.begin, task.spans.back().positions.end});
      if (keys.empty()) continue;
      load_queries(stack);
      const DotScores by_dots(dots_allowed_, q_, stack.size(), width_, scratch_);
      if (task.queries) std::fill_n(dq_.data, stack.size() * padded_, 0.0F);
      auto span = std::ranges::partition_point(
          task.spans, [&](const KeySpan& one) { return one.positions.end <= keys.begin; });
      for (int64_t page = pages_of(keys).begin; page < pages_of(keys).end; ++page) {
        load_page(stack, page, task.queries);
        const Range own = on_page(keys, page);
        if (!by_dots.write(stack.keys<T>(page), own, p_)) {
          dot_with_page(arithmetic_, q_, stack.size(), width_, keys_, own, p_);
        }
        score_gradients(stack, own);
        if (task.queries) add_query_gradients(stack, page);
        for (; span != task.spans.end() && span->positions.begin / kPageSize == page; ++span) {
          if (t >= span->tiles.begin) add_key_gradients(stack, *span, keys.within(span->positions));
        }
      }
      for (int64_t i = 0; task.queries && i < stack.size(); ++i) {
        copy_floats(dq_.row(i), width_, stack.in(grads_.dq, i));
      }
    }
  }

 private:
  void add_query_gradients(const Stack& stack, int64_t page) {
    add_masked_product<float>({.a = ds_.data,
                               .a_row = kPageSize,
                               .b = {turned_keys_.data, padded_},
                               .out = dq_,
                               .arithmetic = arithmetic_},
                              stack.size(), width_,
                              [&](int64_t i) { return on_page(stack.visible(i), page); });
  }

  void add_key_gradients(const Stack& stack, const KeySpan& span, Range keys) {
    if (keys.empty()) return;
    const auto viewers = [&](int64_t key) {
      const int64_t first = keys.begin + key - stack.tile.position;
      const int64_t end = attention_.window > 0 ? first + attention_.window : kQueryTile;
      const Range rows = Range{first, end}.within({0, stack.tile.rows.size()});
      return Range{rows.begin * stack.group, rows.end * stack.group};
    };
    const auto add_to = [&](const Tensor& gradient, View<float> weights, View<float> terms) {
      add_masked_product<float>(
          {.a = weights.data + keys.begin % kPageSize,
           .a_row = 1,
           .a_step = kPageSize,
           .b = {terms.data, padded_},
           .out = view(gradient).at(span.row + keys.begin - span.positions.begin,
                                    stack.kv_head * width_),
           .arithmetic = arithmetic_},
          keys.size(), width_, viewers);
    };
    add_to(grads_.dk, ds_, q_);
    add_to(grads_.dv, p_, dy_);
  }

  // A task without queries has one span. Sequences may hold its keys in different pages, but with
  // the same contents, so it loads them once.
  void load_page(const Stack& stack, int64_t page, bool for_queries) {
    if (keys_.data != nullptr && !for_queries) return;
    keys_ = as_floats(stack.keys<T>(page), kPageSize * width_, wide_keys_);
    transpose(stack.values<T>(page), kPageSize, width_, turned_values_);
    if (for_queries) transpose(keys_, width_, kPageSize, turned_keys_);
  }

  void load_queries(const Stack& stack) {
    stack.gather(attention_.q, {0, stack.size()}, q_);
    stack.gather(grads_.dy, {0, stack.size()}, dy_, operand_precision(arithmetic_));
    for (int64_t i = 0; i < stack.size(); ++i) {
      std::copy_n(stack.in(attention_.softmax, i, 2), 2, statistics_.row(i));
      statistics_.row(i)[2] =
          static_cast<float>(dot(dy_.row(i), stack.in(attention_.y, i), width_));
    }
  }

  // Turns the raw scores in p_ into probabilities, and fills ds_, for these keys of a page. Entries
  // that a query cannot see hold garbage.
  void score_gradients(const Stack& stack, Range keys) {
    dot_with_page<float>(arithmetic_, dy_, stack.size(), width_, {turned_values_.data, kPageSize},
                         keys, ds_);
    const Vec scale = all(attention_.scale);
    const Range cols = widened(keys, kLanes);
    for (int64_t i = 0; i < stack.size(); ++i) {
      const Vec maximum = all(statistics_.row(i)[0]);
      const Vec inverse_sum = all(statistics_.row(i)[1]);
      const Vec mean = all(statistics_.row(i)[2]);
      float* p_row = p_.row(i);
      float* ds_row = ds_.row(i);
      for (int64_t j = cols.begin; j < cols.end; j += kLanes) {
        const Vec p = exp(load(p_row + j) * scale - maximum) * inverse_sum;
        store(p, p_row + j);
        store(p * (load(ds_row + j) - mean) * scale, ds_row + j);
      }
    }
  }

  const Attention& attention_;
  const AttentionGradients& grads_;
  Arithmetic arithmetic_;
  bool dots_allowed_;
  Scratch& scratch_;
  int64_t width_;
  int64_t padded_;
  View<float> q_;  // a row per stacked query, like the next four
  View<float> dy_;
  View<float> dq_;
  View<float> p_;
  View<float> ds_;
  View<float> turned_values_;  // [head_dim, keys]
  View<float> turned_keys_;    // [keys, head_dim]
  float* wide_keys_;
  View<const float> keys_;  // [head_dim, keys]
  View<float> statistics_;  // maximum, 1 / sum, <dy, y>
};

void CpuDevice::attend_backward(const Attention& attention, const AttentionGradients& grads) {
  const int64_t kv_heads = attention.cache.shape.kv_heads;
  const std::vector<AttentionTask> tasks = attention_tasks(
      grads.spans, std::ssize(attention.tiles), ceil_div(4 * (pool_.threads() - 1), kv_heads));
  for_tasks(std::ssize(tasks) * kv_heads, 4 * attention_work(attention),
            [&](int64_t index, Scratch& scratch) {
              with_element(attention.cache.pages.dtype(), [&]<class T>(T) {
                AttentionBackward<T>(attention, grads, arithmetic(), allows_dots(attention.cache),
                                     scratch)
                    .run(tasks[index / kv_heads], index % kv_heads);
              });
            });
}
