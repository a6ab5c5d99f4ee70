// The gated delta rule. A task has one head of one scan.
//
// A state's columns never meet, so a narrow strip of them stays in the L1 cache for a whole scan,
// with a column to a lane. The gradients of q, k and the decay sum over the columns instead. Given
// what each row wrote, no two elements of the state meet, so they take it with a row to a lane.

// A head's rows lie too far apart for the processor to fetch them ahead by itself.
constexpr int64_t kRowsAhead = 4;

// One head's columns of a scan's rows.
struct HeadScan {
  const DeltaRule& rule;
  const Scan& scan;
  int64_t head;
  int64_t keys = rule.key_dim();
  int64_t values = rule.value_dim();
  int64_t rows = scan.rows.size();

  View<float> of(const Tensor& tensor) const {
    return view(tensor).at(scan.rows.begin, head * (tensor.cols() / rule.heads()));
  }
  View<float> state(const Tensor& tensor, int64_t row = 0) const {
    return {tensor.row(row) + head * keys * values, values};
  }
  HWY_INLINE void prefetch_keys(View<float> qs, View<float> ks, int64_t t) const {
    for (const float* row : {qs.row(t), ks.row(t)}) prefetch_rows(View<const float>{row}, 1, keys);
  }
  // That row t starts from, if t is a multiple of the interval.
  View<float> kept_state(const Tensor& kept, int64_t t) const {
    return t == 0 ? state(scan.before) : state(kept, DeltaRule::kept_index(scan.rows.begin + t));
  }
};

// Two vectors' worth of a row. Two chains at once hide the latency of each.
struct Pair {
  static constexpr int64_t kWidth = 2 * kLanes;

  Vec low;
  Vec high;

  HWY_INLINE static Pair zeros() { return {zero(), zero()}; }
  HWY_INLINE static Pair read(const float* from, int64_t count = kWidth) {
    if (count <= kLanes) return {load(from, count), zero()};
    return {load(from), load(from + kLanes, count - kLanes)};
  }
  HWY_INLINE void write(float* to, int64_t count = kWidth) const {
    store(low, to, std::min(count, kLanes));
    if (count > kLanes) store(high, to + kLanes, count - kLanes);
  }
  HWY_INLINE Pair times(Vec factor) const { return {factor * low, factor * high}; }
  // this + factor * other
  HWY_INLINE Pair plus(Vec factor, const Pair& other) const {
    return {fma(factor, other.low, low), fma(factor, other.high, high)};
  }
};

// A strip of a state's columns.
class Strip {
 public:
  Strip(View<float> state, int64_t keys, Range columns) : keys_(keys), columns_(columns) {
    for (int64_t i = 0; i < keys; ++i) set(i, read(state.row(i)));
  }

  // The strip's columns of a row.
  HWY_INLINE Pair read(const float* row) const {
    return Pair::read(row + columns_.begin, columns_.size());
  }
  HWY_INLINE void write(const Pair& pair, float* row) const {
    pair.write(row + columns_.begin, columns_.size());
  }
  HWY_INLINE void prefetch(std::initializer_list<const float*> rows) const {
    for (const float* row : rows)
      prefetch_rows(View<const float>{row + columns_.begin}, 1, columns_.size());
  }

  HWY_INLINE Pair operator[](int64_t i) const { return Pair::read(&data_[i * Pair::kWidth]); }
  HWY_INLINE void set(int64_t i, const Pair& pair) { pair.write(&data_[i * Pair::kWidth]); }
  void copy_to(View<float> state) const {
    for (int64_t i = 0; i < keys_; ++i) write((*this)[i], state.row(i));
  }

 private:
  alignas(64) std::array<float, DeltaRule::kWidestHead * Pair::kWidth> data_;
  int64_t keys_;
  Range columns_;
};

// Runs a strip forward, calling begin(t) before row t and end(t, error, y) after it.
// One sweep over the strip updates it, and reads it with this row's query and the next row's key.
template <class Begin, class End>
HWY_INLINE void run_strip(const HeadScan& head, Strip& strip, const Begin& begin, const End& end) {
  const DeltaRule& rule = head.rule;
  const View<float> qs = head.of(rule.q);
  const View<float> ks = head.of(rule.k);
  const View<float> vs = head.of(rule.v);
  const View<float> betas = head.of(rule.beta);
  const View<float> decays = head.of(rule.decay);
  const int64_t keys = head.keys;
  Pair recalled = Pair::zeros();
  for (int64_t i = 0; i < keys; ++i) recalled = recalled.plus(all(ks.data[i]), strip[i]);
  for (int64_t t = 0; t < head.rows; ++t) {
    begin(t);
    if (const int64_t ahead = t + kRowsAhead; ahead < head.rows) {
      head.prefetch_keys(qs, ks, ahead);
      strip.prefetch({vs.row(ahead)});
    }
    const float* q = qs.row(t);
    const float* k = ks.row(t);
    const float* next_k = ks.row(std::min(t + 1, head.rows - 1));
    const Vec decay = all(*decays.row(t));
    const Pair error = strip.read(vs.row(t)).plus(hn::Neg(decay), recalled);
    const Pair written = error.times(all(*betas.row(t)));
    Pair y = Pair::zeros();
    recalled = Pair::zeros();
    for (int64_t i = 0; i < keys; ++i) {
      const Pair now = strip[i].times(decay).plus(all(k[i]), written);
      strip.set(i, now);
      y = y.plus(all(q[i]), now);
      recalled = recalled.plus(all(next_k[i]), now);
    }
    end(t, error, y);
  }
}

// Runs a strip of the state's gradient backward. `dwritten` gets the gradient of beta * error.
// One sweep takes the strip back past a row, and adds what the output of the row before it gives.
HWY_INLINE void run_strip_backward(const HeadScan& head, Strip& strip, View<float> dys,
                                   View<float> dwritten) {
  const View<float> qs = head.of(head.rule.q);
  const View<float> ks = head.of(head.rule.k);
  const View<float> betas = head.of(head.rule.beta);
  const View<float> decays = head.of(head.rule.decay);
  const int64_t keys = head.keys;
  // `later(i)` is what the rows after t give to row i of the state.
  const auto sweep = [&](int64_t t, const auto& later) {
    const float* q = qs.row(t);
    const float* k = ks.row(t);
    const Pair dy = strip.read(dys.row(t));
    Pair sum = Pair::zeros();
    for (int64_t i = 0; i < keys; ++i) {
      const Pair whole = later(i).plus(all(q[i]), dy);
      strip.set(i, whole);
      sum = sum.plus(all(k[i]), whole);
    }
    return sum;
  };
  Pair sum = sweep(head.rows - 1, [&](int64_t i) { return strip[i]; });
  for (int64_t t = head.rows - 1; t >= 0; --t) {
    if (const int64_t ahead = t - kRowsAhead; ahead >= 0) {
      head.prefetch_keys(qs, ks, ahead);
      strip.prefetch({dys.row(ahead), dwritten.row(ahead)});
    }
    strip.write(sum, dwritten.row(t));
    const float* k = ks.row(t);
    const Pair minus_dv = sum.times(all(-*betas.row(t)));
    const Vec decay = all(*decays.row(t));
    const auto back = [&](int64_t i) { return strip[i].plus(all(k[i]), minus_dv).times(decay); };
    if (t > 0) {
      sum = sweep(t - 1, back);
    } else {
      for (int64_t i = 0; i < keys; ++i) strip.set(i, back(i));
    }
  }
}

// The gradients of q, k and the decay, an interval at a time. States are held transposed.
class KeyGradients {
 public:
  KeyGradients(const HeadScan& head, const DeltaRuleGradients& grads, Scratch& scratch)
      : head_(head), grads_(grads) {
    // The extra line keeps successive rows out of the same cache sets.
    const int64_t key_stride = round_up(head.keys, kLineFloats) + kLineFloats;
    const int64_t value_stride = round_up(head.values, kLineFloats) + kLineFloats;
    state_ = {scratch.floats(2 * head.values * key_stride + 3 * kRows * value_stride), key_stride};
    gradient_ = {state_.row(head.values), key_stride};
    written_ = {gradient_.row(head.values), value_stride};
    dy_ = {written_.row(kRows), value_stride};
    dv_ = {dy_.row(kRows), value_stride};
    transpose(head.state(head.scan.gradient), head.keys, head.values, gradient_);
  }

  // Intervals come last first. By now `errors` holds beta * error.
  void add(Range rows) {
    rows_ = rows.size();
    transpose(head_.kept_state(grads_.kept, rows.begin), head_.keys, head_.values, state_);
    const auto part = [&](const Tensor& tensor) { return head_.of(tensor).at(rows.begin, 0); };
    const View<float> qs = part(head_.rule.q);
    const View<float> ks = part(head_.rule.k);
    const View<float> dqs = part(grads_.dq);
    const View<float> dks = part(grads_.dk);
    const View<float> terms = part(grads_.decay_terms);
    for (int64_t t = 0; t < rows_; ++t) {
      decay_[t] = *part(head_.rule.decay).row(t);
      copy_floats(part(grads_.errors).row(t), head_.values, written_.row(t));
      copy_floats(part(grads_.dy).row(t), head_.values, dy_.row(t));
      copy_floats(part(grads_.dv).row(t), head_.values, dv_.row(t));
    }
    for_vectors({0, head_.keys}, [&](int64_t i, int64_t n) {
      for (int64_t t = 0; t < rows_; ++t)
        lanes_[t] = Lanes(load(qs.row(t) + i, n), load(ks.row(t) + i, n));
      int64_t j = 0;
      for (; j + kColumns <= head_.values; j += kColumns) add_columns<kColumns>(i, j);
      for (; j < head_.values; ++j) add_columns<1>(i, j);
      for (int64_t t = 0; t < rows_; ++t) {
        const Lanes& row = lanes_[t];
        store(row.dq, dqs.row(t) + i, n);
        store(fma(all(-decay_[t]), row.dk_read, row.dk_written), dks.row(t) + i, n);
        store(row.ddecay, terms.row(t) + i, n);
      }
    });
    for (int64_t t = 0; t < rows_; ++t) {
      *part(grads_.ddecay).row(t) = static_cast<float>(row_sum(
          {0, head_.keys}, [&](int64_t i, int64_t n) { return load(terms.row(t) + i, n); }));
    }
  }

 private:
  static constexpr int64_t kRows = DeltaRule::kInterval;
  static constexpr int64_t kColumns = 4;

  // A vector's worth of one row's keys, and their chains over the columns so far.
  struct Lanes {
    // An implicit constructor would lack the target's attributes, and fail to compile for NEON.
    HWY_INLINE explicit Lanes(Vec query = zero(), Vec key = zero())
        : q(query), k(key), dq(zero()), dk_written(zero()), dk_read(zero()), ddecay(zero()) {}

    Vec q;
    Vec k;
    Vec dq;
    Vec dk_written;
    Vec dk_read;
    Vec ddecay;
  };

  // Takes kCount elements of the state forward through the interval, and their gradients back.
  template <int64_t kCount>
  HWY_NOINLINE void add_columns(int64_t i, int64_t j) {
    const View<float> written = written_.at(0, j);
    const View<float> dy = dy_.at(0, j);
    const View<float> dv = dv_.at(0, j);
    const int64_t rows = rows_;
    Vec before[kRows][kCount];
    Vec now[kCount];
    for (int64_t c = 0; c < kCount; ++c) now[c] = load(state_.row(j + c) + i);
    for (int64_t t = 0; t < rows; ++t) {
      const Vec decay = all(decay_[t]);
      const Vec k = lanes_[t].k;
      Vec dq = lanes_[t].dq;
#pragma GCC unroll 4
      for (int64_t c = 0; c < kCount; ++c) {
        before[t][c] = now[c];
        now[c] = fma(k, all(written.row(t)[c]), decay * now[c]);
        dq = fma(all(dy.row(t)[c]), now[c], dq);
      }
      lanes_[t].dq = dq;
    }
    Vec d[kCount];
    for (int64_t c = 0; c < kCount; ++c) d[c] = load(gradient_.row(j + c) + i);
    for (int64_t t = rows - 1; t >= 0; --t) {
      const Vec decay = all(decay_[t]);
      Lanes& row = lanes_[t];
      Vec dk_written = row.dk_written;
      Vec dk_read = row.dk_read;
      Vec ddecay = row.ddecay;
#pragma GCC unroll 4
      for (int64_t c = 0; c < kCount; ++c) {
        const Vec dvalue = all(dv.row(t)[c]);
        const Vec whole = fma(row.q, all(dy.row(t)[c]), d[c]);
        dk_written = fma(all(written.row(t)[c]), whole, dk_written);
        dk_read = fma(dvalue, before[t][c], dk_read);
        const Vec decayed = hn::NegMulAdd(row.k, dvalue, whole);
        ddecay = fma(decayed, before[t][c], ddecay);
        d[c] = decay * decayed;
      }
      row.dk_written = dk_written;
      row.dk_read = dk_read;
      row.ddecay = ddecay;
    }
    for (int64_t c = 0; c < kCount; ++c) store(d[c], gradient_.row(j + c) + i);
  }

  Lanes lanes_[kRows];
  std::array<float, kRows> decay_{};
  const HeadScan& head_;
  const DeltaRuleGradients& grads_;
  int64_t rows_ = 0;
  View<float> state_;  // [values, keys], like the next
  View<float> gradient_;
  View<float> written_;  // [kRows, values], like the next two
  View<float> dy_;
  View<float> dv_;
};

void run_head(const HeadScan& head, const Tensor& y, Precision precision) {
  const View<float> before = head.state(head.scan.before);
  const View<float> ys = head.of(y);
  // Strips read the state with a stride that no prefetcher follows.
  prefetch_rows(View<const float>{before.data}, 1, head.keys * head.values);
  for (int64_t s = 0; s * Pair::kWidth < head.values; ++s) {
    Strip strip(before, head.keys, piece(s, Pair::kWidth, head.values));
    run_strip(
        head, strip, [](int64_t) {},
        [&](int64_t t, const Pair&, const Pair& out) {
          strip.write({rounded(out.low, precision), rounded(out.high, precision)}, ys.row(t));
        });
    if (head.scan.after) strip.copy_to(head.state(head.scan.after));
  }
}

void run_head_backward(const HeadScan& head, const DeltaRuleGradients& grads, Scratch& scratch) {
  KeyGradients key_gradients(head, grads, scratch);
  const View<float> errors = head.of(grads.errors);
  const View<float> dv = head.of(grads.dv);
  const View<float> gradient = head.state(head.scan.gradient);
  for (int64_t s = 0; s * Pair::kWidth < head.values; ++s) {
    const Range columns = piece(s, Pair::kWidth, head.values);
    Strip strip(head.state(head.scan.before), head.keys, columns);
    const auto keep = [&](int64_t t) {
      if (t > 0 && t % DeltaRule::kInterval == 0) strip.copy_to(head.kept_state(grads.kept, t));
    };
    run_strip(head, strip, keep, [&](int64_t t, const Pair& error, const Pair&) {
      strip.write(error, errors.row(t));
    });
    Strip dstrip(gradient, head.keys, columns);
    run_strip_backward(head, dstrip, head.of(grads.dy), dv);
    dstrip.copy_to(gradient);
  }
  for (int64_t t = 0; t < head.rows; ++t) {
    const float beta = *head.of(head.rule.beta).row(t);
    *head.of(grads.dbeta).row(t) = static_cast<float>(dot(dv.row(t), errors.row(t), head.values));
    scale_floats(beta, dv.row(t), head.values, dv.row(t), Precision::kFloat32);
    scale_floats(beta, errors.row(t), head.values, errors.row(t), Precision::kFloat32);
  }
  for (int64_t n = ceil_div(head.rows, DeltaRule::kInterval) - 1; n >= 0; --n) {
    key_gradients.add(piece(n, DeltaRule::kInterval, head.rows));
  }
}

void CpuDevice::delta_rule(const DeltaRule& rule, const Tensor& y, Precision precision) {
  const int64_t heads = rule.heads();
  for_tasks(std::ssize(rule.scans) * heads, y.size() * rule.key_dim(), [&](int64_t task, Scratch&) {
    run_head({rule, rule.scans[task / heads], task % heads}, y, precision);
  });
}

void CpuDevice::delta_rule_backward(const DeltaRule& rule, const DeltaRuleGradients& grads) {
  const int64_t heads = rule.heads();
  for_tasks(std::ssize(rule.scans) * heads, 4 * rule.v.size() * rule.key_dim(),
            [&](int64_t task, Scratch& scratch) {
              run_head_backward({rule, rule.scans[task / heads], task % heads}, grads, scratch);
            });
}

void CpuDevice::decay(const Decay& decay, const Tensor& y) {
  for_rows(y.size(), 64, [&](int64_t i) { y.data()[i] = scalar::decay(decay, i).value; });
}

void CpuDevice::decay_backward(const Decay& decay, const Tensor& dy, const Tensor& dx,
                               const Tensor& rate_terms) {
  for_rows(dy.size(), 64, [&](int64_t i) {
    const scalar::DecayTerms terms = scalar::decay(decay, i);
    dx.data()[i] = dy.data()[i] * terms.by_x;
    rate_terms.data()[i] = dy.data()[i] * terms.by_log_rate;
  });
}
