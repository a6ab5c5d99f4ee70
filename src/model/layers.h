// The pieces that blocks are made of.
#pragma once

#include <array>

#include "model/projections.h"
#include "model/spec.h"

namespace zerodrift {

// Sees each sparse layer's routing. It may record on the tape, to add to the logits' gradient.
class RouterObserver {
 public:
  virtual ~RouterObserver() = default;
  virtual void observe(const Pass& pass, const Var& logits, const Assignment& assignment) = 0;
};

// Queries, keys and values, ready for attention, and the normalised input that they came from.
struct Heads {
  Var q;
  Var k;
  Var v;
  Var input;
};

class AttentionProjections {
 public:
  AttentionProjections(const Scope& scope, const ModelSpec& spec);

  Heads split(const Pass& pass, const Var& x) const;
  Var merge(const Pass& pass, const Var& y) const;

 private:
  Projections qkv_;
  Projections output_;
};

// down(silu(gate x) * up x)
class Mlp {
 public:
  Mlp(const Scope& scope, int64_t hidden, int64_t width, bool bias = false);

  Var operator()(const Pass& pass, const Var& x) const;

 private:
  Projections gate_up_;
  Projections down_;
};

// Throws InputError unless there is at least one routed expert, and from one to all are active.
void check_experts(const MoeSpec& moe);

class RoutedExperts {
 public:
  RoutedExperts(const Scope& scope, const ModelSpec& spec, ParameterId router_bias = kNoParameter);

  Var operator()(const Pass& pass, const Var& x, RouterObserver* observer) const;

 private:
  RouterRule rule_;
  Linear router_;
  ParameterId router_bias_;
  Mlp experts_;
};

}  // namespace zerodrift
