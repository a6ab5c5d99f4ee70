#pragma once

#include "model/mixers/recurrent_states.h"
#include "model/projections.h"

namespace zerodrift {

// The recurrent mixer of Qwen3-Next and Qwen3.5: a short convolution, the gated delta rule, and a
// gated norm. Sampler and learner both take the rule a row at a time.
class GatedDeltaNet : public Mixer {
 public:
  GatedDeltaNet(const Scope& scope, const ModelSpec& model, const GatedDeltaNetSpec& spec);

  Var forward(const Pass& pass, const Var& x, const MixerContext& context) const override;
  void update_state(const Pass& pass, const Var& x, const MixerContext& context) const override;

  std::unique_ptr<SequenceCache> make_cache(Device& device, Precision precision,
                                            const CacheCapacity& capacity) const override;
  int64_t cache_bytes(Precision precision, const CacheCapacity& capacity) const override;
  std::unique_ptr<MixerState> make_training_state(
      Device& device, Precision precision, std::span<const BatchSequence> sequences) const override;
  TrainingBytes training_bytes(Precision precision, const BatchShape& shape) const override;

 private:
  struct Inputs {
    Var qkv;  // all the queries, then the keys, then the values
    Var output_gate;
    Var beta;   // before its sigmoid
    Var decay;  // see Decay::x
  };

  Inputs project(const Pass& pass, const Var& x) const;
  // The heads' outputs. It uses up `inputs.qkv`.
  Var recur(const Pass& pass, Inputs& inputs, const MixerContext& context) const;

  GatedDeltaNetSpec spec_;
  StateLayout layout_;
  Projections inputs_;
  ParameterId convolution_;
  ParameterId log_rate_;
  ParameterId decay_bias_;
  RmsNorm norm_;
  Projections output_;
};

}  // namespace zerodrift
