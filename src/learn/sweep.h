#pragma once

#include <functional>
#include <vector>

#include "learn/micro_batch.h"
#include "learn/router_log.h"

namespace zerodrift {

// One micro-batch's way through the model and back, a layer at a time. Forward, a layer takes the
// chunks in order; backward, last first. Scoring is the same sweep without the way back.
class Sweep {
 public:
  // The loss's derivatives for completion token `index` of the micro-batch.
  using TokenLoss = std::function<ScoreGradient(int64_t index, const TokenScore&)>;

  // Runs the layers forward. Without `gradients`, nothing is kept for the way back.
  Sweep(const Runtime& runtime, const MicroBatch& batch, Gradients* gradients, RouterLog* routers);

  // Each completion token's score.
  std::vector<TokenScore> score(const Filter& filter) const;
  // The same, and adds the loss's gradient. It spends the sweep.
  std::vector<TokenScore> learn(const Filter& filter, const TokenLoss& loss);

  int64_t recomputed_layers() const { return recomputed_layers_; }

 private:
  // A chunk's way through one stage, with its tape.
  struct Trace {
    Tape tape;
    GradientSlot input;
    GradientSlot output;
  };

  // What a stage keeps for the way back: its traces, or else its input.
  struct Kept {
    std::vector<Trace> traces;
    Tensor input;
    Packed narrow_input;  // in its place in BF16 mode, where half the bytes lose nothing
  };

  static constexpr int64_t kEntry = Model::kEntry;

  Tensor embedded() const;
  LayerKeys empty_keys(int64_t stage) const;
  Tensor run_chunk(int64_t stage, const Chunk& chunk, const Tensor& h, const LayerKeys& keys,
                   Trace* trace) const;
  Tensor forward(int64_t stage, const Tensor& h, Kept* kept) const;
  void keep_input(const Tensor& h, Kept& kept) const;
  Tensor take_input(Kept& kept) const;
  Tensor backward(int64_t stage, Kept kept, Tensor dh);
  Tensor head_input(const HeadChunk& chunk) const;

  const Runtime& runtime_;
  Device& device_;
  const Model& model_;
  const MicroBatch& batch_;
  Gradients* gradients_;
  RouterLog* routers_;
  Tensor rope_table_;
  std::vector<Kept> kept_;  // by layer
  Tensor output_;           // the residual stream after the last layer
  bool returning_ = false;
  int64_t recomputed_layers_ = 0;
};

}  // namespace zerodrift
