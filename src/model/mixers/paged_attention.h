#pragma once

#include "model/mixers/mixer.h"

namespace zerodrift {

// Causal softmax attention, over all earlier positions or a sliding window, without the
// projections around it. Its state is pages of keys and values: a KvPool in generation, and a
// BatchKv in training.
class PagedAttention : public Mixer {
 public:
  Var forward(const Pass& pass, const Var& x, const MixerContext& context) const final;
  void update_state(const Pass& pass, const Var& x, const MixerContext& context) const final;

  std::unique_ptr<SequenceCache> make_cache(Device& device, Precision precision,
                                            const CacheCapacity& capacity) const final;
  int64_t cache_bytes(Precision precision, const CacheCapacity& capacity) const final;
  std::unique_ptr<MixerState> make_training_state(
      Device& device, Precision precision, std::span<const BatchSequence> sequences) const final;
  TrainingBytes training_bytes(Precision precision, const BatchShape& shape) const final;

 protected:
  // What attention reads, normalised and rotated.
  struct Heads {
    Var q;
    Var k;
    Var v;
    Var gate;  // of the output, in the kinds that have one
  };

  PagedAttention(const HeadShape& heads, const AttentionRule& rule) : heads_(heads), rule_(rule) {}

  virtual Heads project(const Pass& pass, const Var& x, const MixerContext& context) const = 0;
  // The mixer's output, from that of the heads, `y`.
  virtual Var finish(const Pass& pass, const Var& y, const Var& x, const Heads& heads) const = 0;

  HeadShape heads_;
  ParameterId sinks_ = kNoParameter;

 private:
  int64_t cache_pages(const CacheCapacity& capacity) const;
  int64_t page_bytes(Precision precision) const;

  AttentionRule rule_;
};

}  // namespace zerodrift
