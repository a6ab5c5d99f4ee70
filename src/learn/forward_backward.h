#pragma once

#include <functional>
#include <vector>

#include "learn/micro_batch.h"
#include "learn/router_log.h"

namespace zerodrift {

// One micro-batch's way through the model and back, a layer at a time. Forward, a layer takes the
// chunks in order; backward, last first. Scoring is the same without the way back.
class ForwardBackward {
 public:
  // The loss's derivatives for one of the micro-batch's targets.
  using TargetGradient = std::function<ScoreGradient(int64_t target, const TokenScore&)>;

  // Runs the layers forward. Without `gradients`, nothing is saved for a backward pass.
  ForwardBackward(const Runtime& runtime, const MicroBatch& batch, Gradients* gradients,
                  RouterLog* routers);

  // Each target's score.
  std::vector<TokenScore> score(const Filter& filter) const;
  // The same, and adds the loss's gradient. Frees the saved activations, so it can be called only
  // once.
  std::vector<TokenScore> backward(const Filter& filter, const TargetGradient& loss);

  int64_t recomputed_layers() const { return recomputed_layers_; }

 private:
  // A chunk's way through one stage, with its tape.
  struct Trace {
    Tape tape;
    GradientSlot input;
    GradientSlot output;
  };

  // What a stage saves for its backward pass: its mixer's state and its traces, or else its input.
  struct SavedStage {
    std::unique_ptr<MixerState> state;
    std::vector<Trace> traces;
    Tensor input;
  };

  static constexpr int64_t kEntry = Model::kEntry;

  void enter(int64_t stage) const;
  Tensor embedded() const;
  std::unique_ptr<MixerState> empty_state(int64_t stage) const;
  Tensor run_chunk(int64_t stage, const Chunk& chunk, const Tensor& h, MixerState* state,
                   Trace* trace) const;
  Tensor forward_stage(int64_t stage, const Tensor& h, SavedStage* saved) const;
  Tensor backward_stage(int64_t stage, SavedStage saved, Tensor dh);
  Tensor head_input(const HeadChunk& chunk) const;
  Tensor backward_head(const Filter& filter, const TargetGradient& loss,
                       std::span<TokenScore> scores);

  const Runtime& runtime_;
  Device& device_;
  const Model& model_;
  const MicroBatch& batch_;
  Gradients* gradients_;
  RouterLog* routers_;
  RopeTables rope_;
  std::vector<SavedStage> saved_;  // by layer
  Tensor output_;                  // the residual stream after the last layer
  bool going_backward_ = false;
  int64_t recomputed_layers_ = 0;
};

}  // namespace zerodrift
