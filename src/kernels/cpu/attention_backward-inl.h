// Attention's backward pass recomputes probabilities a page at a time. Query gradients are one
// set of tasks and key gradients another, so that every output has a single writer.

// T is the type of the cache's elements.
template <class T>
class AttentionBackward {
 public:
  AttentionBackward(const Attention& attention, const AttentionGradients& grads,
                    Arithmetic arithmetic, Scratch& scratch)
      : attention_(attention),
        grads_(grads),
        arithmetic_(arithmetic),
        width_(attention.cache.shape.head_dim),
        padded_(round_up(width_, kLanes)) {
    const int64_t rows = kQueryTile * attention.cache.shape.group();
    q_ = {scratch.floats(rows * (3 * padded_ + 2 * kPageSize + 3) + 2 * kPageSize * padded_),
          padded_};
    dy_ = {q_.row(rows), padded_};
    dq_ = {dy_.row(rows), padded_};
    p_ = {dq_.row(rows), kPageSize};
    ds_ = {p_.row(rows), kPageSize};
    turned_values_ = {ds_.row(rows), kPageSize};
    turned_keys_ = {turned_values_.row(padded_), padded_};
    statistics_ = {turned_keys_.row(kPageSize), 3};
  }

  void query_gradients(const Stack& stack) {
    load_queries(stack);
    std::fill_n(dq_.data, stack.size() * padded_, 0.0F);
    const Range visible = stack.visible({0, stack.size()});
    for (int64_t page = pages_of(visible).begin; page < pages_of(visible).end; ++page) {
      transpose(stack.values<T>(page), kPageSize, width_, turned_values_);
      transpose(stack.keys<T>(page), width_, kPageSize, turned_keys_);
      score_gradients(stack, page, on_page(visible, page));
      add_masked_product<float>({.a = ds_.data,
                                 .a_row = kPageSize,
                                 .b = {turned_keys_.data, padded_},
                                 .out = dq_,
                                 .arithmetic = arithmetic_},
                                stack.size(), width_,
                                [&](int64_t i) { return on_page(stack.visible(i), page); });
    }
    for (int64_t i = 0; i < stack.size(); ++i)
      copy_floats(dq_.row(i), width_, stack.in(grads_.dq, i));
  }

  void key_gradients(const KeySpan& span, int64_t kv_head) {
    const int64_t page = span.positions.begin / kPageSize;
    bool turned = false;
    for (int64_t t = span.tiles.end - 1; t >= span.tiles.begin; --t) {
      const Stack stack{attention_, attention_.tiles[t], kv_head};
      const Range keys = stack.visible({0, stack.size()}).within(span.positions);
      if (keys.empty()) continue;
      // Sequences may hold the span's keys in different pages, but with the same contents.
      if (!std::exchange(turned, true)) {
        transpose(stack.values<T>(page), kPageSize, width_, turned_values_);
      }
      load_queries(stack);
      score_gradients(stack, page, on_page(keys, page));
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
             .out =
                 view(gradient).at(span.row + keys.begin - span.positions.begin, kv_head * width_),
             .arithmetic = arithmetic_},
            keys.size(), width_, viewers);
      };
      add_to(grads_.dk, ds_, q_);
      add_to(grads_.dv, p_, dy_);
    }
  }

 private:
  void load_queries(const Stack& stack) {
    stack.gather(attention_.q, {0, stack.size()}, q_);
    stack.gather(grads_.dy, {0, stack.size()}, dy_, operand_precision(arithmetic_));
    for (int64_t i = 0; i < stack.size(); ++i) {
      std::copy_n(stack.in(attention_.softmax, i, 2), 2, statistics_.row(i));
      statistics_.row(i)[2] =
          static_cast<float>(dot(dy_.row(i), stack.in(attention_.y, i), width_));
    }
  }

  // Fills p_ and ds_ for these keys of a page. Entries that a query cannot see hold garbage.
  void score_gradients(const Stack& stack, int64_t page, Range keys) {
    dot_with_page(arithmetic_, q_, stack.size(), width_, stack.keys<T>(page), keys, p_);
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
  int64_t width_;
  int64_t padded_;
  View<float> q_;  // a row per stacked query, like the next four
  View<float> dy_;
  View<float> dq_;
  View<float> p_;
  View<float> ds_;
  View<float> turned_values_;  // [head_dim, keys]
  View<float> turned_keys_;    // [keys, head_dim]
  View<float> statistics_;     // maximum, 1 / sum, <dy, y>
};

void CpuDevice::attend_backward(const Attention& attention, const AttentionGradients& grads) {
  const int64_t kv_heads = attention.cache.shape.kv_heads;
  // Key tasks come first: a prompt's are the longest.
  const int64_t key_tasks = std::ssize(grads.spans) * kv_heads;
  for_tasks(key_tasks + std::ssize(attention.tiles) * kv_heads, 4 * attention_work(attention),
            [&](int64_t task, Scratch& scratch) {
              with_element(attention.cache.pages.dtype(), [&]<class T>(T) {
                AttentionBackward<T> backward(attention, grads, arithmetic(), scratch);
                if (task < key_tasks) {
                  backward.key_gradients(grads.spans[task / kv_heads], task % kv_heads);
                } else {
                  backward.query_gradients(
                      {attention, attention.tiles[(task - key_tasks) / kv_heads], task % kv_heads});
                }
              });
            });
}
