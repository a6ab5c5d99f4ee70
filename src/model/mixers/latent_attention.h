#pragma once

#include <optional>

#include "model/mixers/paged_attention.h"
#include "model/projections.h"

namespace zerodrift {

// Multi-head latent attention: every head's key and value come from one narrow vector, and all
// heads share the rotary part of their keys. Sampler and learner both use the expanded form, which
// holds whole keys and values. The narrower of the two is padded with zeros, which changes no sum.
class LatentAttention : public PagedAttention {
 public:
  LatentAttention(const Scope& scope, const ModelSpec& model, const LatentAttentionSpec& spec);

 protected:
  Heads project(const Pass& pass, const Var& x, const MixerContext& context) const override;
  Var finish(const Pass& pass, const Var& y, const Var& x, const Heads& heads) const override;

 private:
  // From a latent vector to the heads.
  struct Expansion {
    RmsNorm norm;
    Projections up;

    Var operator()(const Pass& pass, const Var& latent) const {
      return up(pass, rms_norm(pass, latent, norm)).front();
    }
  };

  Var rotated(const Pass& pass, const Var& x, const MixerContext& context) const;

  LatentAttentionSpec spec_;
  Projections query_down_;  // without a query rank, it gives the heads
  Projections kv_down_;
  Expansion kv_up_;
  Projections output_;
  std::optional<Expansion> query_up_;
};

}  // namespace zerodrift
