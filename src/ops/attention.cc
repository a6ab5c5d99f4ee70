#include "ops/attention.h"

namespace zerodrift {

void PagedRows::append(Range positions, const int32_t* pages) {
  ZD_CHECK(!positions.empty() && positions.size() <= kQueryTile);
  const int64_t first = size();
  tiles.push_back({{first, first + positions.size()}, positions.begin, pages});
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    slots.push_back({static_cast<int32_t>(first + position - positions.begin),
                     pages[position / kPageSize], static_cast<int32_t>(position % kPageSize)});
  }
}

Var attention(const Pass& pass, const Var& q, const Var& k, const Var& v, PagedRows rows,
              LayerKeys& keys, const AttentionRule& rule, ParameterId sinks) {
  // A BF16 cache must not be what rounds them.
  ZD_CHECK(keys.cache.pages.dtype() == DType::kFloat32 ||
           (k.precision == Precision::kBfloat16 && v.precision == Precision::kBfloat16));
  Var y = pass.track(pass.device.empty_like(q.value));
  const Tensor softmax = pass.device.empty(rows.size(), 2 * keys.cache.shape.heads);
  pass.device.store_kv(k.value, v.value, std::exchange(rows.slots, {}), keys.cache);
  pass.device.attend({q.value, keys.cache, rows.tiles, rule.scale, rule.window, y.value, softmax},
                     sinks == kNoParameter ? pass.precision : Precision::kFloat32);
  if (sinks != kNoParameter) {
    pass.device.add_sinks({pass.weights[sinks].vector, y.value, softmax}, pass.precision);
  }
  if (pass.tape == nullptr) return y;

  pass.on_backward(
      y, [&keys, rule, sinks, softmax, rows = std::move(rows), saved_q = pass.save(q),
          saved_y = pass.save(y), q_slot = q.gradient, k_slot = k.gradient, v_slot = v.gradient,
          width = k.value.cols()](const Pass& p, const Tensor& dy) {
        if (!keys.dk) {
          keys.dk = p.device.zeros(keys.gradient_rows, width);
          keys.dv = p.device.zeros(keys.gradient_rows, width);
        }
        Tensor dq = p.device.empty_like(dy);
        p.device.attend_backward(
            {saved_q(), keys.cache, rows.tiles, rule.scale, rule.window, saved_y(), softmax},
            {dy, rows.spans, dq, keys.dk, keys.dv});
        if (sinks != kNoParameter && p.gradients->trains(sinks)) {
          const Tensor terms = p.device.empty(dy.rows(), keys.cache.shape.heads);
          p.device.sinks_backward({p.weights[sinks].vector, saved_y(), softmax}, dy, terms);
          p.add_column_sums(sinks, terms);
        }
        const Range own = Range{0, rows.size()}.shifted(rows.first_key_row);
        p.add_gradient(q_slot, std::move(dq));
        p.add_gradient(k_slot, keys.dk.slice(own));
        p.add_gradient(v_slot, keys.dv.slice(own));
      });
  return y;
}

}  // namespace zerodrift
