#pragma once

#include <array>
#include <optional>

#include "model/mixers/paged_attention.h"
#include "model/projections.h"

namespace zerodrift {

// Attention with grouped key heads, each projected straight from the input.
class SelfAttention : public PagedAttention {
 public:
  SelfAttention(const Scope& scope, const ModelSpec& model, const AttentionSpec& spec);

 protected:
  Heads project(const Pass& pass, const Var& x, const MixerContext& context) const override;
  Var finish(const Pass& pass, const Var& y, const Var& x, const Heads& heads) const override;

  std::optional<std::array<RmsNorm, 2>> qk_norms_;

 private:
  AttentionSpec spec_;
  Projections qkv_;
  Projections output_;
};

}  // namespace zerodrift
