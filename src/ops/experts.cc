#include "ops/experts.h"

namespace zerodrift {
namespace {

// A counting sort. Each run of the tokens becomes a run of every expert, even an empty one, since
// it may close a group that the expert has met before.
void sort_slots(const std::vector<RowRun>& runs, int64_t experts, Assignment& assignment) {
  std::vector<Segment> segments(experts);
  for (const int32_t expert : assignment.experts) ++segments[expert].rows.end;
  int64_t start = 0;
  for (int32_t e = 0; e < experts; ++e) {
    const int64_t count = segments[e].rows.end;
    segments[e] = {e, {start, start}};
    start += count;
  }

  const int64_t slots = std::ssize(assignment.experts);
  assignment.sorted_row.resize(slots);
  assignment.token.resize(slots);
  int64_t slot = 0;
  const auto place_until = [&](int64_t token_end) {
    for (; slot < token_end * assignment.active; ++slot) {
      const int64_t row = segments[assignment.experts[slot]].rows.end++;
      assignment.sorted_row[slot] = static_cast<int32_t>(row);
      assignment.token[row] = static_cast<int32_t>(slot / assignment.active);
    }
  };
  for (const RowRun& run : runs) {
    place_until(run.rows.end);
    for (Segment& segment : segments) {
      const int64_t begin = segment.runs.empty() ? 0 : segment.runs.back().rows.end;
      segment.runs.push_back({{begin, segment.rows.size()}, run.closes_group});
    }
  }
  place_until(slots / assignment.active);
  assignment.segments = std::make_shared<const std::vector<Segment>>(std::move(segments));
}

Var travel(const Pass& pass, const Var& x, const std::shared_ptr<const Journey>& journey,
           bool out) {
  Var y = pass.track(out ? journey->out(x.value) : journey->back(x.value));
  pass.on_backward(y, [journey, out, slot = x.gradient](const Pass& p, const Tensor& dy) {
    p.add_gradient(slot, out ? journey->back(dy) : journey->out(dy));
  });
  return y;
}

}  // namespace

Routes route(const Pass& pass, const Var& logits, ParameterId bias, const RouterRule& rule) {
  const int64_t tokens = logits.value.rows();
  auto assignment = std::make_shared<Assignment>();
  assignment->active = rule.active;
  assignment->experts.resize(tokens * rule.active);
  const Var weights = pass.track(pass.device.empty(tokens, rule.active));
  const Routing args{.scores = rule.scores,
                     .mass = rule.mass,
                     .logits = logits.value,
                     .bias = bias == kNoParameter ? Tensor() : pass.weights[bias].vector,
                     .experts = assignment->experts,
                     .weights = weights.value};
  pass.device.route(args, pass.precision);
  sort_slots(pass.segments->front().runs, rule.experts, *assignment);

  // The step holds the assignment, which `args` points into.
  pass.on_backward(weights,
                   [args, assignment, slot = logits.gradient](const Pass& p, const Tensor& dw) {
                     Tensor dlogits = p.device.empty_like(args.logits);
                     p.device.route_backward(args, dw, dlogits);
                     p.add_gradient(slot, std::move(dlogits));
                   });
  return {weights, assignment};
}

Var dispatch(const Pass& pass, const Var& x, const Routes& routes) {
  const auto& assignment = routes.assignment;
  const auto gather = [&device = pass.device, assignment](const Tensor& rows) {
    Tensor out = device.empty(std::ssize(assignment->token), rows.cols());
    device.combine({rows, assignment->token}, out, Precision::kFloat32);
    return out;
  };
  Var sorted = pass.track(gather(x.value));
  if (pass.tape != nullptr)
    sorted.remake = [gather, source = x.recipe()] { return gather(source()); };
  pass.on_backward(sorted, [assignment, slot = x.gradient](const Pass& p, const Tensor& dy) {
    Tensor dx = p.device.empty(dy.rows() / assignment->active, dy.cols());
    p.device.combine({dy, assignment->sorted_row, assignment->active}, dx, Precision::kFloat32);
    p.add_gradient(slot, std::move(dx));
  });
  return sorted;
}

Var apply_experts(const Pass& pass, const Var& sorted, const Routes& routes,
                  const std::function<Var(const Pass&, const Var&)>& experts) {
  Pass by_expert = pass;
  by_expert.segments = routes.assignment->segments;
  if (pass.experts == nullptr) return experts(by_expert, sorted);
  const auto journey = pass.experts->plan(*routes.assignment);
  by_expert.segments = journey->segments;
  return travel(pass, experts(by_expert, travel(pass, sorted, journey, true)), journey, false);
}

Var combine(const Pass& pass, const Var& sorted, const Routes& routes) {
  const Tensor& weights = routes.weights.value;
  const Combination args{sorted.value, routes.assignment->sorted_row, weights.cols(), weights};
  Var y = pass.track(pass.device.empty(weights.rows(), sorted.value.cols()));
  pass.device.combine(args, y.value, pass.precision);
  pass.on_backward(y, [args, routes, slot = sorted.gradient](const Pass& p, const Tensor& dy) {
    Tensor dsorted = p.device.empty_like(args.source);
    Tensor dweights = p.device.empty_like(args.weights);
    p.device.combine_backward(args, dy, dsorted, dweights);
    p.add_gradient(slot, std::move(dsorted));
    p.add_gradient(routes.weights.gradient, std::move(dweights));
  });
  return y;
}

}  // namespace zerodrift
