#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "model/layers.h"

namespace zerodrift {

// One layer, but for its attention: the only step in which rows meet.
class Block {
 public:
  virtual ~Block() = default;
  virtual Heads before_attention(const Pass& pass, const Var& h,
                                 const Rotation& rotation) const = 0;
  virtual Var after_attention(const Pass& pass, const Var& h, const Heads& heads, const Var& y,
                              RouterObserver* observer) const = 0;
};

// Everything between the embedding and the output head.
struct Network {
  using Transform = std::function<Var(const Pass&, const Var&)>;

  Transform enter;  // from embeddings to the residual stream
  std::vector<std::unique_ptr<const Block>> blocks;
  Transform leave;  // from the residual stream to the head's input
};

// The pre-norm decoder of Llama and its relatives, dense or sparse.
Network build_decoder(const ModelSpec& spec, const Scope& scope);

}  // namespace zerodrift
