#include "ops/attention.h"

namespace zerodrift {

void TokenRows::append(Indices more, int64_t position, const int32_t* pages) {
  ZD_CHECK(!more.empty() && std::ssize(more) <= kQueryTile);
  tiles.push_back({{size(), size() + std::ssize(more)}, position, pages});
  for (const int32_t token : more) {
    slots.push_back({static_cast<int32_t>(size()), pages[position / kPageSize],
                     static_cast<int32_t>(position % kPageSize)});
    positions.push_back(static_cast<int32_t>(position++));
    tokens.push_back(token);
  }
}

Var attention(const Pass& pass, const Var& q, const Var& k, const Var& v, const TokenRows& rows,
              const LayerKeys& keys, const AttentionRule& rule) {
  Var y = pass.track(pass.device.empty_like(q.value));
  const Attention args{.q = q.value,
                       .cache = keys.cache,
                       .tiles = rows.tiles,
                       .scale = rule.scale,
                       .window = rule.window,
                       .y = y.value,
                       .softmax = pass.device.empty(rows.size(), 2 * keys.cache.shape.heads)};
  pass.device.store_kv(k.value, v.value, rows.slots, keys.cache);
  pass.device.attend(args, pass.precision);

  pass.on_backward(y,
                   [args, &rows, sums = keys.sums, q_slot = q.gradient, k_slot = k.gradient,
                    v_slot = v.gradient, width = k.value.cols()](const Pass& p, const Tensor& dy) {
                     if (!sums->dk) {
                       sums->dk = p.device.zeros(sums->rows, width);
                       sums->dv = p.device.zeros(sums->rows, width);
                     }
                     Tensor dq = p.device.empty_like(dy);
                     p.device.attend_backward(args, {dy, rows.spans, dq, sums->dk, sums->dv});
                     const Range own = Range{0, rows.size()}.shifted(rows.first_key_row);
                     p.add_gradient(q_slot, std::move(dq));
                     p.add_gradient(k_slot, sums->dk.slice(own));
                     p.add_gradient(v_slot, sums->dv.slice(own));
                   });
  return y;
}

}  // namespace zerodrift
