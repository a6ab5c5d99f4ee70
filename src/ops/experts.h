// Routing tokens to experts and back. Both directions, forward and backward, are gathers.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

struct RouterRule {
  int64_t experts = 0;
  int64_t active = 0;  // K
  RouterScores scores = RouterScores::kSoftmax;
  float mass = 1;
};

// A slot is one of a token's K choices. Slots are sorted by expert, and stably, so each expert
// sees its tokens in their order.
struct Assignment {
  int64_t active = 0;
  std::vector<int32_t> experts;     // by slot
  std::vector<int32_t> sorted_row;  // by slot
  std::vector<int32_t> token;       // by sorted row
  Segments segments;                // one per expert
};

struct Routes {
  Var weights;  // [tokens, K]
  std::shared_ptr<const Assignment> assignment;
};

// `bias` may be kNoParameter, and gets no gradient.
Routes route(const Pass& pass, const Var& logits, ParameterId bias, const RouterRule& rule);

// x's rows in sorted order.
Var dispatch(const Pass& pass, const Var& x, const Routes& routes);

// The way of sorted rows to the ranks that hold their experts. Each direction is the other's
// backward pass, and all those ranks take it together.
class Journey {
 public:
  virtual ~Journey() = default;
  virtual Tensor out(const Tensor& sorted) const = 0;
  virtual Tensor back(const Tensor& worked) const = 0;

  Segments segments;  // of the rows that arrive here
};

class ExpertExchange {
 public:
  virtual ~ExpertExchange() = default;
  virtual std::shared_ptr<const Journey> plan(const Assignment& assignment) = 0;
};

// Applies `experts` to the sorted rows, under a pass whose segments are the experts', on whichever
// ranks hold them.
Var apply_experts(const Pass& pass, const Var& sorted, const Routes& routes,
                  const std::function<Var(const Pass&, const Var&)>& experts);

// Each token's K expert outputs, weighted and added best first.
Var combine(const Pass& pass, const Var& sorted, const Routes& routes);

}  // namespace zerodrift
