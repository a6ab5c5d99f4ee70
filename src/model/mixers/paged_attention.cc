#include "model/mixers/paged_attention.h"

#include <algorithm>

#include "model/mixers/batch_kv.h"
#include "model/mixers/kv_pool.h"

namespace zerodrift {

Var PagedAttention::forward(const Pass& pass, const Var& x, const MixerContext& context) const {
  auto& state = dynamic_cast<PagedKv&>(context.state);
  const Heads heads = project(pass, x, context);
  const Var y = attention(pass, heads.q, heads.k, heads.v, state.locate(context.rows), state.keys,
                          rule_, sinks_);
  state.after_pass(context.rows);
  return finish(pass, y, x, heads);
}

void PagedAttention::update_state(const Pass& pass, const Var& x,
                                  const MixerContext& context) const {
  auto& state = dynamic_cast<PagedKv&>(context.state);
  const Heads heads = project(pass, x, context);
  pass.device.store_kv(heads.k.value, heads.v.value, state.locate(context.rows).slots,
                       state.keys.cache);
  state.after_pass(context.rows);
}

// A window may begin and end in mid-page, and a pass holds its new rows' pages besides.
int64_t PagedAttention::cache_pages(const CacheCapacity& capacity) const {
  if (rule_.window == 0) return capacity.pages;
  const int64_t window_pages = std::min(ceil_div(rule_.window, kPageSize) + 1, capacity.pages);
  return std::min(capacity.pages,
                  capacity.sequences * window_pages + ceil_div(capacity.rows, kPageSize));
}

int64_t PagedAttention::page_bytes(Precision precision) const {
  return heads_.page_elements() * size_of(dtype_for(precision));
}

std::unique_ptr<SequenceCache> PagedAttention::make_cache(Device& device, Precision precision,
                                                          const CacheCapacity& capacity) const {
  const Tensor pages =
      device.empty(cache_pages(capacity), heads_.page_elements(), dtype_for(precision));
  return std::make_unique<KvPool>(device, KvCache{pages, heads_}, rule_.window, capacity.sequences);
}

int64_t PagedAttention::cache_bytes(Precision precision, const CacheCapacity& capacity) const {
  return cache_pages(capacity) * page_bytes(precision);
}

std::unique_ptr<MixerState> PagedAttention::make_training_state(
    Device& device, Precision precision, std::span<const BatchSequence> sequences) const {
  auto state = std::make_unique<BatchKv>(sequences);
  state->keys.cache = {device.empty(state->pages(), heads_.page_elements(), dtype_for(precision)),
                       heads_};
  return state;
}

TrainingBytes PagedAttention::training_bytes(Precision precision, const BatchShape& shape) const {
  const int64_t longest =
      shape.groups * most_pages(shape.prompt_length, shape.completion_rows, 1, shape.completions);
  // Many groups share the rows only if they are short. A prompt then leaves less than one page
  // unfilled, and a completion less than two, as it copies its prompt's last page.
  const int64_t shared = shape.rows / kPageSize + shape.groups * (1 + 2 * shape.completions);
  return {.state = std::min(longest, shared) * page_bytes(precision),
          .gradient = shape.rows * page_bytes(Precision::kFloat32) / kPageSize};
}

}  // namespace zerodrift
