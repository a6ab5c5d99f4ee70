// Routing, and the ordered gathers that stand in for scatter-adds.

// Routes a vector's worth of tokens, one to a lane, so that no branch depends on the logits.
class RouterLanes {
 public:
  RouterLanes(const Routing& routing, Range tokens, Scratch& scratch)
      : routing_(routing),
        tokens_(tokens),
        experts_(routing.logits.cols()),
        active_(routing.weights.cols()),
        logits_{scratch.floats((experts_ + 2 * active_) * kLanes), kLanes},
        best_{logits_.row(experts_), kLanes},
        ids_{best_.row(active_), kLanes} {
    transpose(view(routing.ranks_by()).at(tokens.begin, 0), tokens.size(), experts_, logits_);
    for (int64_t e = 0; e < experts_; ++e) insert(e);
    for (int64_t t = 0; t < tokens.size(); ++t) {
      for (int64_t k = 0; k < active_; ++k) {
        routing.experts[(tokens.begin + t) * active_ + k] = static_cast<int32_t>(ids_.row(k)[t]);
      }
    }
  }

  void write_weights(Precision precision) const {
    if (routing_.bias || routing_.ranking || is_sigmoid(routing_.scores) || experts_ > kRowBlock) {
      // These need FP64 sums, or logits that the choice did not keep.
      for (int64_t t = tokens_.begin; t < tokens_.end; ++t) {
        scalar::RouterRow(routing_, t).write_weights(routing_.weights.row(t), precision);
      }
      return;
    }
    Vec maximum = all(-math::kInfinity);
    for (int64_t e = 0; e < experts_; ++e) {
      maximum = hn::IfThenElse(load(logits_.row(e)) > maximum, load(logits_.row(e)), maximum);
    }
    maximum += zero();
    const Vec sum = routing_.scores == RouterScores::kSoftmax
                        ? exponentiate(logits_, experts_, maximum)
                        : zero();
    const Vec chosen = exponentiate(best_, active_, maximum);
    // Dividing two floats in FP64 and then rounding is the same as dividing them in FP32.
    for (int64_t k = 0; k < active_; ++k) {
      const Vec share =
          load(best_.row(k)) / (routing_.scores == RouterScores::kSoftmax ? sum : chosen);
      store(rounded(all(routing_.mass) * share, precision), best_.row(k));
      for (int64_t t = 0; t < tokens_.size(); ++t)
        routing_.weights.row(tokens_.begin + t)[k] = best_.row(k)[t];
    }
  }

 private:
  // One step of scalar::choose_experts.
  HWY_INLINE void insert(int64_t expert) const {
    Vec value = load(logits_.row(expert));
    if (routing_.bias) value += all(routing_.bias.data()[expert]);
    const Vec id = all(static_cast<float>(expert));
    auto rising = hn::FirstN(kFloats, kLanes);
    for (int64_t slot = std::min(expert, active_); slot >= 0; --slot) {
      const int64_t above = std::max<int64_t>(slot - 1, 0);
      const auto passes =
          slot > 0 ? hn::And(rising, value > load(best_.row(above))) : hn::FirstN(kFloats, 0);
      const auto place = [&](View<float> rows, Vec own) {
        const Vec stays = hn::IfThenElse(rising, own, load(rows.row(slot)));
        store(hn::IfThenElse(passes, load(rows.row(above)), stays), rows.row(slot));
      };
      if (slot < active_) {
        place(best_, value);
        place(ids_, id);
      }
      rising = passes;
    }
  }

  // Replaces each row by exp(row - maximum), and returns each lane's row sum of them.
  static Vec exponentiate(View<float> rows, int64_t count, Vec maximum) {
    Vec sums[kRowLanes];
    for (Vec& sum : sums) sum = zero();
    for (int64_t i = 0; i < count; ++i) {
      store(exp(load(rows.row(i)) - maximum), rows.row(i));
      sums[i % kRowLanes] += load(rows.row(i));
    }
    for (int64_t half = kRowLanes / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }

  const Routing& routing_;
  Range tokens_;
  int64_t experts_;
  int64_t active_;
  View<float> logits_;  // a row per expert
  View<float> best_;    // a row per choice, like the next
  View<float> ids_;
};

void CpuDevice::rank_experts(const Tensor& logits, const Tensor& bias, const ExpertGroups& groups,
                             const Tensor& ranking) {
  for_rows(logits.rows(), 8 * logits.cols(), [&](int64_t t) {
    for_vectors({0, logits.cols()}, [&](int64_t e, int64_t n) {
      store(sigmoid(load(logits.row(t) + e, n)) + load(bias.data() + e, n), ranking.row(t) + e, n);
    });
    scalar::keep_best_groups(ranking.row(t), logits.cols(), groups);
  });
}

void CpuDevice::route(const Routing& routing, Precision precision) {
  const int64_t tokens = routing.logits.rows();
  for_ranges(
      ceil_div(tokens, kLanes), 4 * kLanes * routing.logits.cols(),
      [&](Range blocks, Scratch& scratch) HWY_FLATTEN {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          RouterLanes(routing, piece(block, kLanes, tokens), scratch).write_weights(precision);
        }
      });
}

void CpuDevice::route_backward(const Routing& routing, const Tensor& dweights,
                               const Tensor& dlogits) {
  for_rows(dlogits.rows(), 32 * dlogits.cols(), [&](int64_t t) {
    scalar::RouterRow(routing, t).write_gradient(dweights.row(t), dlogits.row(t));
  });
}

void CpuDevice::softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                             const Tensor& dlogits) {
  for_rows(logits.rows(), 64 * logits.cols(), [&](int64_t t) {
    mean.data()[t] =
        scalar::softmax_mean(logits.row(t), values.row(t), logits.cols(), dlogits.row(t));
  });
}

void CpuDevice::combine(const Combination& combination, const Tensor& out, Precision precision) {
  const View<float> source = view(combination.source);
  const float* weights = combination.weights.data();
  const int64_t terms = combination.terms;
  for_rows(out.rows(), (terms + 1) * out.cols(), [&](int64_t t) {
    for_vectors({0, out.cols()}, [&](int64_t i, int64_t n) {
      Vec sum = all(-0.0F);
      for (int64_t slot = t * terms; slot < (t + 1) * terms; ++slot) {
        sum = fma(all(weights != nullptr ? weights[slot] : 1.0F),
                  load(source.row(combination.rows[slot]) + i, n), sum);
      }
      store(rounded(sum, precision), out.row(t) + i, n);
    });
  });
}

void CpuDevice::combine_backward(const Combination& combination, const Tensor& dout,
                                 const Tensor& dsource, const Tensor& dweights) {
  for_rows(std::ssize(combination.rows), 2 * dout.cols(), [&](int64_t slot) {
    const float* d = dout.row(slot / combination.terms);
    const int64_t row = combination.rows[slot];
    dweights.data()[slot] = static_cast<float>(dot(d, combination.source.row(row), dout.cols()));
    scale_floats(combination.weights.data()[slot], d, dout.cols(), dsource.row(row),
                 Precision::kFloat32);
  });
}

void CpuDevice::add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) {
  for_rows(std::ssize(lists.targets), 2 * out.cols(), [&](int64_t list) {
    float* target = out.row(lists.targets[list]);
    for_vectors({0, out.cols()}, [&](int64_t i, int64_t n) {
      Vec sum = zero();
      for (int32_t j = lists.offsets[list]; j < lists.offsets[list + 1]; ++j) {
        sum += load(source.row(lists.sources[j]) + i, n);
      }
      store(load(target + i, n) + sum, target + i, n);
    });
  });
}
