// The half of a layer that works on each row alone: an MLP, or a mixture of experts.
#pragma once

#include <memory>

#include "model/scope.h"
#include "model/spec.h"

namespace zerodrift {

// Sees each sparse layer's routing. It may record on the tape, to add to the logits' gradient.
class RouterObserver {
 public:
  virtual ~RouterObserver() = default;
  virtual void observe(const Pass& pass, const Var& logits, const Assignment& assignment) = 0;
};

struct FeedForwardContext {
  ExpertDispatcher* dispatcher = nullptr;  // null if every expert's weights are here
  RouterObserver* observer = nullptr;
  std::span<float> route_margins;  // by row, or empty; see lower_to_margins
};

class FeedForward {
 public:
  virtual ~FeedForward() = default;
  virtual Var forward(const Pass& pass, const Var& x, const FeedForwardContext& context) const = 0;
};

// Declares the parameters of the layer's feed-forward in `layer`.
std::unique_ptr<const FeedForward> make_feed_forward(const Scope& layer, const ModelSpec& model,
                                                     const FeedForwardSpec& spec);

}  // namespace zerodrift
