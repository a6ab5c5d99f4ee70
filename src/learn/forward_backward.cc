#include "learn/forward_backward.h"

#include <utility>

#include "base/progress.h"

namespace zerodrift {
namespace {

template <class T>
std::span<T> part(std::span<T> all, Range range) {
  return all.subspan(range.begin, range.size());
}

}  // namespace

ForwardBackward::ForwardBackward(const Runtime& runtime, const MicroBatch& batch,
                                 Gradients* gradients, RouterLog* routers)
    : runtime_(runtime),
      device_(runtime.device),
      model_(runtime.model),
      batch_(batch),
      gradients_(gradients),
      routers_(routers),
      rope_(model_.rope_tables(device_, batch.positions)),
      saved_(model_.layers()) {
  Activity activity("forward", model_.layers(), "layers");
  output_ = forward_stage(kEntry, embedded(), nullptr);
  for (int64_t layer = 0; layer < model_.layers(); ++layer) {
    const bool returns = gradients != nullptr && layer >= model_.lowest_trained_layer();
    output_ = forward_stage(layer, output_, returns ? &saved_[layer] : nullptr);
    activity.advance();
  }
}

void ForwardBackward::enter(int64_t stage) const {
  std::optional<int64_t> next;
  if (!going_backward_ && stage < model_.layers()) {
    next = stage + 1;
  } else if (gradients_ != nullptr && stage > model_.lowest_trained_layer()) {
    next = stage - 1;
  }
  runtime_.enter_stage(stage, next);
}

Tensor ForwardBackward::embedded() const {
  enter(kEntry);
  return embed(runtime_.pass(batch_.size()), model_.embedding(), batch_.tokens);
}

std::unique_ptr<MixerState> ForwardBackward::empty_state(int64_t stage) const {
  if (stage == kEntry) return nullptr;
  return model_.block(stage).mixer->make_training_state(device_, runtime_.snapshot.precision,
                                                        batch_.sequences);
}

Tensor ForwardBackward::run_chunk(int64_t stage, const Chunk& chunk, const Tensor& h,
                                  MixerState* state, Trace* trace) const {
  runtime_.safe_point();
  Pass pass = runtime_.pass(chunk.rows.size(), chunk.runs);
  if (trace != nullptr) {
    pass.tape = &trace->tape;
    pass.gradients = gradients_;
  }
  if (routers_ != nullptr) routers_->expect(stage, chunk, going_backward_);
  const Var x = pass.track(h.slice(chunk.range));
  const Var y = stage == kEntry
                    ? model_.enter(pass, x)
                    : model_.block(stage).forward(
                          pass, x, {{chunk.rows, *state, rope_}, {runtime_.dispatcher, routers_}});
  if (trace != nullptr) {
    trace->input = x.gradient;
    trace->output = y.gradient;
  }
  return y.value;
}

Tensor ForwardBackward::forward_stage(int64_t stage, const Tensor& h, SavedStage* saved) const {
  // The residual stream has been rounded to the precision, so this type loses nothing.
  const DType saved_dtype = dtype_for(runtime_.snapshot.precision);
  const bool taped = saved != nullptr && stage >= model_.layers() - runtime_.limits.taped_layers;
  if (taped) {
    saved->traces.assign(batch_.chunks.size(), {Tape(saved_dtype)});
  } else if (saved != nullptr) {
    saved->input = device_.cast(h, saved_dtype);
  }
  enter(stage);
  std::unique_ptr<MixerState> state = empty_state(stage);
  const auto run = [&](size_t i) {
    return run_chunk(stage, batch_.chunks[i], h, state.get(), taped ? &saved->traces[i] : nullptr);
  };
  Tensor out;
  if (batch_.chunks.size() == 1) {
    out = run(0);
  } else {
    out = device_.empty_like(h);
    for (size_t i = 0; i < batch_.chunks.size(); ++i) {
      device_.copy(run(i), out.slice(batch_.chunks[i].range));
    }
  }
  if (taped) saved->state = std::move(state);
  return out;
}

// Takes the gradient of the stage's output, and returns that of its input.
Tensor ForwardBackward::backward_stage(int64_t stage, SavedStage saved, Tensor dh) {
  enter(stage);
  const bool recompute = saved.traces.empty();
  const Tensor input = device_.cast(std::exchange(saved.input, {}), DType::kFloat32);
  const int64_t chunks = std::ssize(batch_.chunks);
  if (recompute && stage != kEntry) {
    ++recomputed_layers_;
    saved.state = empty_state(stage);
    // The last chunk goes first, and needs the mixer's state from all that come before it.
    const Block& block = model_.block(stage);
    for (const Chunk& chunk : std::span(batch_.chunks).first(chunks - 1)) {
      const Pass pass = runtime_.pass(chunk.rows.size());
      block.mixer->update_state(pass, block.mixer_norm(pass, pass.track(input.slice(chunk.range))),
                                {chunk.rows, *saved.state, rope_});
    }
  }
  for (int64_t i = chunks - 1; i >= 0; --i) {
    runtime_.safe_point();
    const Chunk& chunk = batch_.chunks[i];
    Trace fresh{Tape()};
    if (recompute) run_chunk(stage, chunk, input, saved.state.get(), &fresh);
    Trace& trace = recompute ? fresh : saved.traces[i];
    if (trace.input == trace.output) continue;  // the stage is the identity
    *trace.output = chunks == 1 ? std::exchange(dh, Tensor()) : dh.slice(chunk.range);
    trace.tape.backward();
    if (chunks == 1) return Pass::take(trace.input);
    device_.copy(Pass::take(trace.input), dh.slice(chunk.range));
  }
  return dh;
}

Tensor ForwardBackward::head_input(const HeadChunk& chunk) const {
  runtime_.safe_point();
  Tensor rows = device_.empty(chunk.range.size(), output_.cols());
  device_.combine({output_, part<const int32_t>(batch_.predictors, chunk.range)}, rows,
                  Precision::kFloat32);
  return rows;
}

std::vector<TokenScore> ForwardBackward::score(const Filter& filter) const {
  enter(model_.layers());
  std::vector<TokenScore> scores(batch_.targets.size());
  for (const HeadChunk& chunk : batch_.head_chunks) {
    const Var logits = model_.logits(runtime_.pass(chunk.range.size()), {head_input(chunk)});
    device_.score(logits.value, filter, part<const int32_t>(batch_.targets, chunk.range),
                  part<TokenScore>(scores, chunk.range));
  }
  return scores;
}

// Fills `scores`, and returns the gradient of the head's input, a row for each target. A chunk's
// logits become their own gradient, and are gone before the next chunk's are made.
Tensor ForwardBackward::backward_head(const Filter& filter, const TargetGradient& loss,
                                      std::span<TokenScore> scores) {
  enter(model_.layers());
  Tensor dhead = device_.empty(std::ssize(scores), output_.cols());
  for (const HeadChunk& chunk : batch_.head_chunks) {
    Tape tape;
    Pass pass = runtime_.pass(chunk.range.size(), chunk.runs);
    pass.tape = &tape;
    pass.gradients = gradients_;
    const Var h = pass.track(head_input(chunk));
    Var logits = model_.logits(pass, h);
    const auto own = part(scores, chunk.range);
    device_.score(logits.value, filter, part<const int32_t>(batch_.targets, chunk.range), own);
    std::vector<ScoreGradient> derivatives;
    for (int64_t t = chunk.range.begin; t < chunk.range.end; ++t) {
      derivatives.push_back(loss(t, scores[t]));
    }
    device_.score_backward(logits.value, filter, own, derivatives);
    *logits.gradient = std::exchange(logits.value, Tensor());
    tape.backward();
    device_.copy(Pass::take(h.gradient), dhead.slice(chunk.range));
  }
  gradients_->end_stage();
  return dhead;
}

std::vector<TokenScore> ForwardBackward::backward(const Filter& filter,
                                                  const TargetGradient& loss) {
  ZD_CHECK(gradients_ != nullptr && !going_backward_);
  going_backward_ = true;
  Activity activity("backward", model_.layers(), "layers");
  std::vector<TokenScore> scores(batch_.targets.size());
  Tensor dhead = backward_head(filter, loss, scores);

  Tensor dh = std::exchange(output_, Tensor());
  device_.clear(dh);
  device_.add_rows(std::exchange(dhead, Tensor()), batch_.predicted, dh);
  for (int64_t layer = model_.layers() - 1; layer >= 0; --layer) {
    dh = backward_stage(layer, std::move(saved_[layer]), std::move(dh));
    gradients_->end_stage();
    activity.advance();
    if (layer == model_.lowest_trained_layer()) return scores;
  }
  dh = backward_stage(kEntry, {.input = embedded()}, std::move(dh));
  for (const RowRun& run : batch_.pack_rows) {
    embed_backward(*gradients_, model_.embedding(), run.pack,
                   part<const int32_t>(batch_.tokens, run.rows), dh.slice(run.rows),
                   model_.spec().padding_token);
  }
  gradients_->end_stage();
  return scores;
}

}  // namespace zerodrift
