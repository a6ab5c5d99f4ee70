#include "model/mixers/attention.h"

#include <algorithm>

#include "model/mixers/batch_kv.h"
#include "model/mixers/kv_pool.h"

namespace zerodrift {

SelfAttention::SelfAttention(const Scope& scope, const ModelSpec& model, const AttentionSpec& spec)
    : spec_(spec),
      qkv_(scope,
           {{"q_proj", spec.heads.heads * spec.heads.head_dim},
            {"k_proj", spec.heads.kv_heads * spec.heads.head_dim},
            {"v_proj", spec.heads.kv_heads * spec.heads.head_dim}},
           model.hidden, spec.qkv_bias),
      output_(scope, {{"o_proj", model.hidden}}, spec.heads.heads * spec.heads.head_dim,
              spec.output_bias) {
  if (spec.qk_norm == QkNorm::kNone) return;
  const auto norm = [&](const char* name, int64_t heads) {
    const int64_t width = spec.heads.head_dim * (spec.qk_norm == QkNorm::kWhole ? heads : 1);
    return scope.norm(name, width, model.norm_epsilon);
  };
  qk_norms_ = {norm("q_norm", spec.heads.heads), norm("k_norm", spec.heads.kv_heads)};
}

std::vector<Var> SelfAttention::project(const Pass& pass, const Var& x,
                                        const MixerContext& context) const {
  std::vector<Var> qkv = qkv_(pass, x);
  for (size_t i = 0; i < 2; ++i) {
    if (qk_norms_) qkv[i] = rms_norm(pass, qkv[i], (*qk_norms_)[i]);
    if (!spec_.rope) continue;
    qkv[i] =
        rotate(pass, qkv[i],
               {context.rope.at(spec_.rope.get()), context.rows.positions, spec_.heads.head_dim});
  }
  return qkv;
}

Var SelfAttention::forward(const Pass& pass, const Var& x, const MixerContext& context) const {
  auto& state = dynamic_cast<PagedKv&>(context.state);
  const std::vector<Var> qkv = project(pass, x, context);
  const Var y =
      attention(pass, qkv[0], qkv[1], qkv[2], state.locate(context.rows), state.keys, spec_.rule);
  state.after_pass(context.rows);
  return output_(pass, finish_heads(pass, y, x, qkv[2])).front();
}

void SelfAttention::update_state(const Pass& pass, const Var& x,
                                 const MixerContext& context) const {
  auto& state = dynamic_cast<PagedKv&>(context.state);
  const std::vector<Var> qkv = project(pass, x, context);
  pass.device.store_kv(qkv[1].value, qkv[2].value, state.locate(context.rows).slots,
                       state.keys.cache);
  state.after_pass(context.rows);
}

// A window may begin and end in mid-page, and a pass holds its new rows' pages besides.
int64_t SelfAttention::cache_pages(const CacheCapacity& capacity) const {
  if (spec_.rule.window == 0) return capacity.pages;
  const int64_t window_pages = std::min(ceil_div(spec_.rule.window, kPageSize) + 1, capacity.pages);
  return std::min(capacity.pages,
                  capacity.sequences * window_pages + ceil_div(capacity.rows, kPageSize));
}

int64_t SelfAttention::page_bytes(Precision precision) const {
  return spec_.heads.page_elements() * size_of(dtype_for(precision));
}

std::unique_ptr<SequenceCache> SelfAttention::make_cache(Device& device, Precision precision,
                                                         const CacheCapacity& capacity) const {
  const Tensor pages =
      device.empty(cache_pages(capacity), spec_.heads.page_elements(), dtype_for(precision));
  return std::make_unique<KvPool>(device, KvCache{pages, spec_.heads}, spec_.rule.window,
                                  capacity.sequences);
}

int64_t SelfAttention::cache_bytes(Precision precision, const CacheCapacity& capacity) const {
  return cache_pages(capacity) * page_bytes(precision);
}

std::unique_ptr<MixerState> SelfAttention::make_training_state(
    Device& device, Precision precision, std::span<const BatchSequence> sequences) const {
  auto state = std::make_unique<BatchKv>(sequences);
  state->keys.cache = {
      device.empty(state->pages(), spec_.heads.page_elements(), dtype_for(precision)), spec_.heads};
  return state;
}

TrainingBytes SelfAttention::training_bytes(Precision precision, const BatchShape& shape) const {
  const int64_t longest =
      shape.groups * most_pages(shape.prompt_length, shape.completion_rows, 1, shape.completions);
  // Many groups share the rows only if they are short. A prompt then leaves less than one page
  // unfilled, and a completion less than two, as it copies its prompt's last page.
  const int64_t shared = shape.rows / kPageSize + shape.groups * (1 + 2 * shape.completions);
  return {.state = std::min(longest, shared) * page_bytes(precision),
          .gradient = shape.rows * page_bytes(Precision::kFloat32) / kPageSize};
}

}  // namespace zerodrift
