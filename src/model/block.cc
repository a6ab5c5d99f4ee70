#include "model/block.h"

#include <utility>

namespace zerodrift {

Var Block::forward(const Pass& pass, const Var& h, const LayerContext& context) const {
  const auto joined = [&](const Var& stream, const Var& change, const Transform& norm) {
    return add(pass, stream, norm ? norm(pass, change) : change, residual_scale);
  };
  const Var mixed =
      joined(h, mixer->forward(pass, mixer_norm(pass, h), context.mixer), mixer_output_norm);
  const Var change =
      feed_forward->forward(pass, feed_forward_norm(pass, mixed), context.feed_forward);
  return joined(mixed, change, feed_forward_output_norm);
}

Network build_decoder(const ModelSpec& spec, const Scope& scope) {
  const auto norm = [&](const Scope& where, const char* name) -> Transform {
    return [rms = where.norm(name, spec.hidden, spec.norm_epsilon, spec.gains_from_one)](
               const Pass& pass, const Var& x) { return rms_norm(pass, x, rms); };
  };
  Network network;
  network.enter = [factor = spec.embedding_scale](const Pass& pass, const Var& x) {
    return scale(pass, x, factor);
  };
  for (int64_t l = 0; l < std::ssize(spec.layers); ++l) {
    const Scope layer = scope.layer(l);
    Block& block = network.blocks.emplace_back();
    block.mixer_norm = norm(layer, "input_layernorm");
    block.mixer = make_mixer(layer, spec, spec.layers[l].mixer);
    block.feed_forward_norm = norm(layer, "post_attention_layernorm");
    if (spec.output_norms) {
      block.mixer_output_norm =
          std::exchange(block.feed_forward_norm, norm(layer, "pre_feedforward_layernorm"));
    }
    block.feed_forward = make_feed_forward(layer, spec, spec.layers[l].feed_forward);
    if (spec.output_norms)
      block.feed_forward_output_norm = norm(layer, "post_feedforward_layernorm");
    block.residual_scale = spec.residual_scale;
  }
  network.leave = [last = norm(scope, "norm"), factor = spec.logit_scale](const Pass& pass,
                                                                          const Var& h) {
    return scale(pass, last(pass, h), factor);
  };
  return network;
}

}  // namespace zerodrift
