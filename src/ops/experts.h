// Routing tokens to experts and back. Both directions, forward and backward, are gathers.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

struct RouterRule {
  int64_t experts = 0;
  int64_t active = 0;  // K
  RouterScores scores = RouterScores::kSoftmax;
  float mass = 1;
  double epsilon = 1e-9;  // see RouterScores
  // With groups, the bias is added to a logit's sigmoid and not to the logit.
  std::optional<ExpertGroups> groups;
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

// Lowers each token's entry of `margins` to the lead of its last chosen expert over the best of the
// rest, in the scores that the router ranks by.
void lower_to_margins(const Pass& pass, const Tensor& logits, ParameterId bias,
                      const RouterRule& rule, std::span<float> margins);

// x's rows in sorted order.
Var dispatch(const Pass& pass, const Var& x, const Routes& routes);

// All of a layer's experts as one function, of a pass that has a segment for each.
using Experts = std::function<Var(const Pass& by_expert, const Var& sorted)>;

// Takes rows to experts whose weights are elsewhere, and brings the results back.
class ExpertDispatcher {
 public:
  virtual ~ExpertDispatcher() = default;
  // Gives what experts(by_expert, sorted) would if all the weights were here. The backward
  // pass may call a copy of `experts` again.
  virtual Var apply(const Pass& by_expert, const Var& sorted, const Experts& experts) = 0;
};

// Applies each expert to its sorted rows. `dispatcher` may be null.
Var apply_experts(const Pass& pass, const Var& sorted, const Routes& routes, const Experts& experts,
                  ExpertDispatcher* dispatcher);

// Each token's K expert outputs, weighted and added best first.
Var combine(const Pass& pass, const Var& sorted, const Routes& routes);

// All four steps above, for a pass with no tape whose choices nobody reads. They stay on the
// device, so the host never waits for it.
Var mix_experts(const Pass& pass, const Var& x, const Var& logits, ParameterId bias,
                const RouterRule& rule, const Experts& experts);

}  // namespace zerodrift
