#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "model/feed_forward/feed_forward.h"
#include "model/mixers/mixer.h"

namespace zerodrift {

// Any function of each row alone, such as a norm.
using Transform = std::function<Var(const Pass&, const Var&)>;

struct LayerContext {
  MixerContext mixer;
  FeedForwardContext feed_forward;
};

// One pre-norm layer. The members are in the order in which they declare their parameters.
struct Block {
  Transform mixer_norm;
  std::unique_ptr<const Mixer> mixer;
  Transform mixer_output_norm;  // it may be empty, like the feed-forward's
  Transform feed_forward_norm;
  std::unique_ptr<const FeedForward> feed_forward;
  Transform feed_forward_output_norm;
  float residual_scale = 1;

  Var forward(const Pass& pass, const Var& h, const LayerContext& context) const;
};

// Everything between the embedding and the output head.
struct Network {
  Transform enter;  // from embeddings to the residual stream
  std::vector<Block> blocks;
  Transform leave;  // from the residual stream to the head's input
};

// The decoder of Llama and its relatives: RMS norms, and each layer as its spec says.
Network build_decoder(const ModelSpec& spec, const Scope& scope);

}  // namespace zerodrift
