// Kernels that work a row at a time, routers and gathers among them.
#include <cmath>

#include "kernels/op_cases.h"

namespace zerodrift::test::ops {
namespace {

// One row, a few, or enough elements for threads to share.
int64_t rows_for(Trial& t, int64_t width) {
  return t.dice.pick<int64_t>({1, 3, 9, 1 + 40'000 / std::max<int64_t>(width, 16)});
}

void keep_routing(Trial& t, const Routing& routing) {
  const Tensor dlogits = t.poisoned_like(routing.logits);
  t.device.route(routing, t.precision());
  t.device.route_backward(routing, t.input(dlogits.rows(), routing.weights.cols()), dlogits);
  t.keep("experts", std::vector<double>(routing.experts.begin(), routing.experts.end()));
  t.keep("weights", routing.weights);
  t.keep("dlogits", dlogits);
}

}  // namespace

void add(Trial& t) {
  const int64_t cols = t.cycle({1, 7, 16, 67, 1031});
  const Tensor b = t.input(rows_for(t, cols), cols);
  const Tensor a = t.variant % 4 == 0 ? Tensor() : t.input(b.rows(), cols);
  const Tensor out = t.cycle({t.poisoned_like(b), a, b, t.poisoned_like(b)});
  t.device.add(a, t.dice.pick({1.0F, 0.37F}), b, out, t.precision());
  t.keep("out", out);
}

void copy_columns(Trial& t) {
  const int64_t width = t.cycle({1, 3, 8, 16, 21, 130});
  const int64_t rows = rows_for(t, width);
  const ColumnCopy copy{t.input(rows, width + 5), t.dice.between(0, 5), t.input(rows, width + 8),
                        t.dice.between(0, 8), width};
  t.device.copy_columns(copy);
  t.keep("to", copy.to);
}

void rms_norm(Trial& t) {
  const int64_t cols = t.cycle({1, 6, 15, 16, 17, 64, 129, 1023, 1024, 1025, 2567});
  const Norm norm{t.input(rows_for(t, cols), cols, t.dice.pick({1.0, 1e-4, 1e6})),
                  t.variant % 2 == 0 ? t.input(1, cols) : Tensor(), 1e-6F, t.variant % 4 == 2,
                  t.variant % 4 == 3 ? 0.3F : 1.0F};
  const Tensor y = t.poisoned_like(norm.x);
  const Tensor dx = t.poisoned_like(y);
  const Tensor gain_terms = norm.gain && t.variant % 6 != 0 ? t.poisoned_like(y) : Tensor();
  t.device.rms_norm(norm, y, t.precision());
  t.device.rms_norm_backward(norm, t.input(y.rows(), cols), dx, gain_terms);
  t.keep("y", y);
  t.keep("dx", dx);
  t.keep("gain terms", gain_terms);
}

void gated_activation(Trial& t) {
  const Activation activation = t.cycle({Activation::kSilu, Activation::kSigmoid, Activation::kGelu,
                                         Activation::kTanh, Activation::kClampedSilu});
  const int64_t width =
      activation == Activation::kClampedSilu ? 1 : t.cycle({1, 1, 1, 6, 17, 1030});
  const int64_t gates = width > 17 ? 1 : t.dice.pick({1, 5, 16, 131});
  const int64_t rows = rows_for(t, gates * width);
  // The wide deviation passes both ends of exp's range.
  const GatedActivation gate{
      {activation, t.dice.pick({1.0F, 2.0F}), t.dice.pick({0.3F, 1.702F}), 1.1F},
      t.input(rows, gates, t.dice.pick({2.0, 60.0})),
      t.variant % 6 == 0 ? Tensor() : t.input(rows, gates * width)};
  const Tensor y = t.poisoned(rows, gates * width);
  const Tensor dg = t.poisoned_like(gate.g);
  const Tensor dx = gate.x ? t.poisoned_like(y) : Tensor();
  t.device.gated_activation(gate, y, t.precision());
  t.device.gated_activation_backward(gate, t.input(rows, y.cols()), dg, dx);
  t.keep("y", y);
  t.keep("dg", dg);
  t.keep("dx", dx);
}

void rotate(Trial& t) {
  const int64_t head_dim = t.cycle({2, 6, 8, 20, 36, 64, 132});
  const int64_t pairs = head_dim % 4 == 0 && t.variant % 2 == 0 ? head_dim / 4 : head_dim / 2;
  const int64_t cols = head_dim * t.dice.between(1, 5);
  const Tensor x = t.input(rows_for(t, cols), cols);
  const std::vector<int32_t> positions = t.dice.indices(x.rows(), 50);
  const Tensor y = t.poisoned_like(x);
  t.device.rotate({t.input(50, 2 * pairs), positions, head_dim, t.dice.flip()}, x, y,
                  t.precision());
  t.keep("y", y);
}

void remove_value_component(Trial& t) {
  const int64_t head_dim = t.cycle({1, 4, 8, 20, 64, 132, 1028});
  const int64_t v_cols = head_dim * t.dice.between(1, 3);
  const int64_t cols = v_cols * t.dice.between(1, 3);
  const int64_t rows = rows_for(t, cols);
  const ValueComponent component{t.input(rows, cols), t.input(rows, v_cols), head_dim};
  const Tensor z = t.poisoned(rows, cols);
  const Tensor dy = t.poisoned(rows, cols);
  const Tensor dv = t.poisoned(rows, v_cols);
  t.device.remove_value_component(component, z, t.precision());
  t.device.remove_value_component_backward(component, t.input(rows, cols), dy, dv);
  t.keep("z", z);
  t.keep("dy", dy);
  t.keep("dv", dv);
}

void sinks(Trial& t) {
  const int64_t width = t.cycle({1, 6, 64, 132});
  const int64_t heads = t.dice.between(1, 5);
  const int64_t rows = rows_for(t, heads * width);
  std::vector<float> softmax = t.dice.normal(2 * rows * heads, 3);
  for (size_t i = 1; i < softmax.size(); i += 2) softmax[i] = 1 / (1 + softmax[i] * softmax[i]);
  // The wide deviation leaves nothing to the keys, or nothing to the sink.
  const Sinks sinks{t.input(1, heads, t.variant < 4 ? 2 : 200), t.input(rows, heads * width),
                    t.tensor(softmax, 2 * heads)};
  const Tensor terms = t.poisoned(rows, heads);
  t.device.add_sinks(sinks, t.precision());
  t.device.sinks_backward(sinks, t.input(rows, heads * width), terms);
  t.keep("y", sinks.y);
  t.keep("softmax", sinks.softmax);
  t.keep("terms", terms);
}

void route(Trial& t) {
  const int64_t experts = t.cycle({1, 2, 7, 16, 33, 64, 256});
  const int64_t active = t.dice.between(1, std::min<int64_t>(experts, 18));
  const int64_t tokens = t.dice.pick({1, 5, 70});
  std::vector<float> logits = t.values(tokens * experts, t.dice.pick({1e-3, 2.0, 50.0}));
  if (t.dice.flip()) {
    for (float& logit : logits) logit = std::round(logit);  // ties, of +0 with -0 too
  }
  std::vector<int32_t> chosen(tokens * active, -1);
  const Routing routing{t.cycle({RouterScores::kSoftmax, RouterScores::kSoftmaxOfChosen,
                                 RouterScores::kNormalisedSigmoid}),
                        t.dice.pick({1.0F, 2.5F}),
                        t.tensor(logits, experts),
                        t.variant % 2 == 0 ? t.input(1, experts, 0.3) : Tensor(),
                        chosen,
                        t.poisoned(tokens, active)};
  keep_routing(t, routing);
}

void route_in_groups(Trial& t) {
  const int64_t count = t.cycle({1, 2, 3, 8, 64, 5});
  const ExpertGroups groups{count, t.dice.between(1, count)};
  const int64_t size = t.dice.pick({2, 3, 17});
  const int64_t active = t.dice.between(1, std::min<int64_t>(groups.kept * size, 9));
  const int64_t tokens = t.dice.pick({1, 5, 40});
  std::vector<float> logits = t.values(tokens * count * size, 2);
  const bool ties = t.dice.flip();
  for (float& logit : logits) logit = ties ? std::round(logit) : logit;
  std::vector<int32_t> chosen(tokens * active, -1);
  const Routing routing{
      .scores = t.variant < 6 ? RouterScores::kNormalisedSigmoid : RouterScores::kSigmoid,
      .mass = 2.5F,
      .logits = t.tensor(logits, count * size),
      .experts = chosen,
      .weights = t.poisoned(tokens, active),
      .ranking = t.poisoned(tokens, count * size),
      .epsilon = t.dice.pick({1e-20, 0.1})};
  t.device.rank_experts(routing.logits, t.input(1, count * size, ties ? 0 : 0.3), groups,
                        routing.ranking);
  t.keep("ranking", routing.ranking);
  keep_routing(t, routing);
}

void softmax_mean(Trial& t) {
  const int64_t cols = t.cycle({1, 5, 16, 33, 256, 1030});
  const Tensor logits = t.input(t.dice.between(1, 40), cols, 3);
  const Tensor mean = t.poisoned(logits.rows(), 1);
  const Tensor dlogits = t.poisoned_like(logits);
  t.device.softmax_mean(logits, t.input(logits.rows(), cols), mean, dlogits);
  t.keep("mean", mean);
  t.keep("dlogits", dlogits);
}

void combine(Trial& t) {
  const int64_t cols = t.cycle({1, 7, 16, 19, 64, 131, 1031});
  const int64_t terms = t.dice.pick({1, 2, 3, 8});
  const int64_t tokens = rows_for(t, cols * terms);
  const std::vector<int32_t> order = t.dice.permutation(tokens * terms);
  const Combination weighted{t.input(tokens * terms, cols), order, terms, t.input(tokens, terms)};
  const Tensor out = t.poisoned(tokens, cols);
  const Tensor dsource = t.poisoned_like(weighted.source);
  const Tensor dweights = t.poisoned(tokens, terms);
  t.device.combine(weighted, out, t.precision());
  t.device.combine_backward(weighted, t.input(tokens, cols), dsource, dweights);
  t.keep("out", out);
  t.keep("dsource", dsource);
  t.keep("dweights", dweights);

  const std::vector<int32_t> repeating = t.dice.indices(tokens * terms, tokens);
  t.device.combine({weighted.source, repeating, terms}, out, Precision::kFloat32);
  t.keep("gathered", out);
}

void add_rows(Trial& t) {
  const int64_t cols = t.cycle({1, 7, 16, 19, 131, 1031});
  const Tensor out = t.input(40, cols);
  RowLists lists{t.dice.permutation(out.rows()), {0}, {}};
  lists.targets.resize(t.variant == 0 ? 0 : 31);
  while (lists.offsets.size() <= lists.targets.size()) {
    lists.offsets.push_back(lists.offsets.back() + t.dice.pick({0, 1, 2, 5, 40}));
  }
  lists.sources = t.dice.indices(lists.offsets.back(), 23);
  t.device.add_rows(t.input(23, cols), lists, out);
  t.keep("out", out);
}

}  // namespace zerodrift::test::ops
