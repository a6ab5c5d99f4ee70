#include "ops/experts.h"

#include <algorithm>
#include <cmath>

namespace zerodrift {
namespace {

// A counting sort. Each run of the tokens becomes a run of every expert, even an empty one, since
// it may close a pack that the expert has met before.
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
      segment.runs.push_back({{begin, segment.rows.size()}, run.closes_pack, run.pack});
    }
  }
  place_until(slots / assignment.active);
  assignment.segments = std::make_shared<const std::vector<Segment>>(std::move(segments));
}

// Without the experts' ids.
Routing routing_of(const Pass& pass, const Tensor& logits, ParameterId bias,
                   const RouterRule& rule) {
  Routing routing{.scores = rule.scores,
                  .mass = rule.mass,
                  .logits = logits,
                  .weights = pass.device.empty(logits.rows(), rule.active),
                  .epsilon = rule.epsilon};
  if (rule.groups) {
    routing.ranking = pass.device.empty_like(logits);
    pass.device.rank_experts(logits, pass.weights[bias].vector, *rule.groups, routing.ranking);
  } else if (bias != kNoParameter) {
    routing.bias = pass.weights[bias].vector;
  }
  return routing;
}

}  // namespace

void lower_to_margins(const Pass& pass, const Tensor& logits, ParameterId bias,
                      const RouterRule& rule, std::span<float> margins) {
  if (rule.active == rule.experts) return;
  const Routing routing = routing_of(pass, logits, bias, rule);
  std::vector<float> scores = pass.device.to_host(routing.ranks_by());
  const std::vector<float> added =
      routing.bias ? pass.device.to_host(routing.bias) : std::vector<float>(rule.experts);
  for (int64_t token = 0; token < logits.rows(); ++token) {
    const auto own = std::span(scores).subspan(token * rule.experts, rule.experts);
    std::ranges::transform(own, added, own.begin(), std::plus());
    if (std::ranges::any_of(own, [](float score) { return std::isnan(score); })) continue;
    std::ranges::partial_sort(own, own.begin() + rule.active + 1, std::greater());
    margins[token] = std::min(margins[token], own[rule.active - 1] - own[rule.active]);
  }
}

Routes route(const Pass& pass, const Var& logits, ParameterId bias, const RouterRule& rule) {
  const int64_t tokens = logits.value.rows();
  auto assignment = std::make_shared<Assignment>();
  assignment->active = rule.active;
  assignment->experts.resize(tokens * rule.active);
  Routing args = routing_of(pass, logits.value, bias, rule);
  args.experts = assignment->experts;
  pass.device.route(args, pass.precision);
  args.ranking = {};
  const Var weights = pass.track(args.weights);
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
  Var sorted = pass.track(gather(x.value), x.precision);
  if (pass.tape == nullptr) return sorted;
  sorted.recompute = [gather, saved_x = pass.save_or_recompute(x)] { return gather(saved_x()); };
  pass.on_backward(sorted, [assignment, slot = x.gradient](const Pass& p, const Tensor& dy) {
    Tensor dx = p.device.empty(dy.rows() / assignment->active, dy.cols());
    p.device.combine({dy, assignment->sorted_row, assignment->active}, dx, Precision::kFloat32);
    p.add_gradient(slot, std::move(dx));
  });
  return sorted;
}

Var apply_experts(const Pass& pass, const Var& sorted, const Routes& routes, const Experts& experts,
                  ExpertDispatcher* dispatcher) {
  Pass by_expert = pass;
  by_expert.segments = routes.assignment->segments;
  return dispatcher != nullptr ? dispatcher->apply(by_expert, sorted, experts)
                               : experts(by_expert, sorted);
}

Var combine(const Pass& pass, const Var& sorted, const Routes& routes) {
  const Tensor& weights = routes.weights.value;
  const auto arguments = [routes](const Tensor& source) {
    const Tensor& shares = routes.weights.value;
    return Combination{source, routes.assignment->sorted_row, shares.cols(), shares};
  };
  Var y = pass.track(pass.device.empty(weights.rows(), sorted.value.cols()));
  pass.device.combine(arguments(sorted.value), y.value, pass.precision);
  if (pass.tape == nullptr) return y;
  pass.on_backward(y, [arguments, routes, saved = pass.save(sorted), slot = sorted.gradient](
                          const Pass& p, const Tensor& dy) {
    const Combination args = arguments(saved());
    Tensor dsorted = p.device.empty_like(args.source);
    Tensor dweights = p.device.empty_like(args.weights);
    p.device.combine_backward(args, dy, dsorted, dweights);
    p.add_gradient(slot, std::move(dsorted));
    p.add_gradient(routes.weights.gradient, std::move(dweights));
  });
  return y;
}

Var mix_experts(const Pass& pass, const Var& x, const Var& logits, ParameterId bias,
                const RouterRule& rule, const Experts& experts) {
  ZD_CHECK(pass.tape == nullptr);
  Device& device = pass.device;
  const int64_t slots = x.value.rows() * rule.active;
  const auto indices = [&](int64_t count) { return device.empty(count, 1, DType::kInt32); };
  const auto gather = [&](const Tensor& source, const Tensor& rows, const Tensor& weights,
                          Precision precision) {
    const int64_t terms = weights ? weights.cols() : 1;
    Tensor out = device.empty(slots / terms, source.cols());
    device.combine({source, Indices(rows.data<int32_t>(), slots), terms, weights, true}, out,
                   precision);
    return out;
  };
  const SortedSlots sorted{indices(slots), indices(slots), indices(rule.experts + 1)};
  Routing routing = routing_of(pass, logits.value, bias, rule);
  device.route_and_sort(routing, sorted, pass.precision);
  routing.ranking = {};

  Pass by_expert = pass;
  by_expert.segments = nullptr;
  by_expert.expert_offsets = sorted.offsets;
  const Var outputs = experts(
      by_expert, pass.track(gather(x.value, sorted.token, {}, Precision::kFloat32), x.precision));
  return pass.track(gather(outputs.value, sorted.sorted_row, routing.weights, pass.precision));
}

}  // namespace zerodrift
