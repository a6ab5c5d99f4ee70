#include "plan/costs.h"

#include <algorithm>

#include "generate/sequence_state.h"

namespace zerodrift {
namespace {

int64_t aligned(int64_t bytes) { return round_up(bytes, Arena::kAlignment); }

int64_t peak_of(const StageCost::Taped& cost) { return std::max(cost.forward, cost.backward); }

}  // namespace

Costs::Costs(const Model& model, const Device& device, Precision precision)
    : model_(model),
      precision_(precision),
      stages_(model, device, precision),
      trained_(model.layers() + 1),
      waiting_(model.layers() + 1),
      row_bytes_(model.spec().hidden * kFloat),
      padding_(stages_.most_tensors * Arena::kAlignment) {
  for (ParameterId id = 0; id < std::ssize(model.parameters()); ++id) {
    const Parameter& parameter = model.parameters()[id];
    if (!parameter.trained || (id == model.embedding() && id != model.head())) continue;
    const int64_t stage = parameter.layer >= 0 ? parameter.layer : model.layers();
    trained_[stage] += aligned(parameter.size() * kFloat);
    if (!device.uses_tensor_cores() || !parameter.is_matrix()) continue;
    for (const int64_t width : {parameter.rows, parameter.cols}) {
      const Tensor rows({}, kMmaDepth, width);
      waiting_[stage] +=
          aligned(rows.bytes()) + (device.stages_operands() ? staged_bytes(rows) : 0);
    }
  }
}

// Of the largest micro-batch.
struct Costs::Sizes {
  BatchShape shape;
  int64_t tokens;
  int64_t head_rows;
  int64_t stream;  // bytes of the residual stream
  int64_t rope;
  bool split;
};

Costs::Sizes Costs::sizes(const Workload& work, const WorkLimits& limits) const {
  const int64_t packs = std::min(limits.merged_packs, work.packs());
  const int64_t groups = std::min(packs * work.pack_groups(), work.groups);
  const bool runs_last_token = work.balanced && model_.spec().experts() > 0;
  const int64_t completion_rows = work.completion_length - (runs_last_token ? 0 : 1);
  const int64_t group_rows = work.prompt_length + work.generations * completion_rows;
  const int64_t pack_rows = std::min(groups * group_rows, work.pack_tokens - 1 + group_rows);
  const int64_t rows =
      std::max(pack_rows, std::min({groups * group_rows, packs * pack_rows, limits.chunk_rows}));
  const int64_t tokens = std::min(rows + groups * work.generations, groups * work.group_tokens());
  const int64_t chunk_rows = std::min(rows, limits.chunk_rows);
  return {
      .shape = {groups, work.prompt_length, work.generations, completion_rows, rows, chunk_rows},
      .tokens = tokens,
      .head_rows = std::min(tokens, limits.head_rows),
      .stream = aligned(rows * row_bytes_),
      .rope = model_.rope_bytes(work.prompt_length + work.completion_length),
      .split = rows > limits.chunk_rows};
}

// At worst a rank works on its whole team's rows, and holds them as they arrive and as they leave.
StageCost Costs::layer_in_team(int64_t layer, int64_t team) const {
  const StageCost& alone = stages_.layers[layer];
  const MoeSpec* moe = model_.spec().layers[layer].moe();
  if (team == 1 || moe == nullptr) return alone;
  const int64_t travelling = 2 * moe->router.active * row_bytes_;
  // The rows that arrive cannot be recomputed here, so the tape holds them.
  const auto shared = [&](const StageCost::Taped& cost) {
    return StageCost::Taped{team * (cost.forward + travelling), team * cost.tape + travelling,
                            team * (cost.backward + travelling)};
  };
  return {team * (alone.forward + travelling), shared(alone.recomputed), shared(alone.kept)};
}

// What the head's backward pass holds besides the residual stream.
int64_t Costs::head_peak(const Workload& work, const WorkLimits& limits, const Sizes& s) const {
  int64_t carried = work.sharded ? trained_.back() : 0;
  if (work.pack_groups() * work.group_tokens() > limits.head_rows) {
    carried = trained_.back() * (limits.head_rows >= kChainLength ? 1 : 2) + waiting_.back();
  }
  return s.tokens * row_bytes_ + s.head_rows * (row_bytes_ + peak_of(stages_.head.recomputed)) +
         carried;
}

int64_t Costs::learning(const Workload& work, const WorkLimits& limits) const {
  const Sizes s = sizes(work, limits);
  const int64_t rows = s.shape.rows;
  const bool narrow = precision_ == Precision::kBfloat16;
  // A split pack has a second stream: the output going forward, and its gradient going back. Going
  // back it also carries each weight's open chain, and a partial once a chain is full.
  const int64_t second_stream = s.split ? s.stream : 0;
  const int64_t carries =
      s.split ? (work.sharded || rows > kChainLength ? 2 : 1) : (work.sharded ? 1 : 0);

  int64_t below = 0;  // saved by the layers below the one at work
  int64_t peak = s.stream + s.shape.chunk_rows * peak_of(stages_.entry.recomputed) + second_stream;
  for (int64_t l = 0; l < model_.layers(); ++l) {
    const StageCost layer = layer_in_team(l, work.learner_team);
    const TrainingBytes mixer = model_.block(l).mixer->training_bytes(precision_, s.shape);
    const int64_t common = below + mixer.state + second_stream;
    const int64_t gradients = mixer.gradient + carries * trained_[l] + (s.split ? waiting_[l] : 0);
    if (l >= model_.layers() - limits.taped_layers) {
      // A BF16 tape has its own copy of the input, so the FP32 one goes after the forward pass.
      const int64_t input = narrow ? 0 : s.stream;
      const int64_t other_tapes = (rows - s.shape.chunk_rows) * layer.kept.tape;
      peak = std::max(
          {peak, common + other_tapes + s.stream + s.shape.chunk_rows * layer.kept.forward,
           common + other_tapes + input + s.shape.chunk_rows * layer.kept.backward + gradients});
      below += input + rows * layer.kept.tape + mixer.state;
    } else {
      // It holds its output's gradient while it runs forward again.
      const int64_t waiting = s.split ? 0 : s.stream;
      peak = std::max(peak, common + s.stream + waiting +
                                s.shape.chunk_rows * peak_of(layer.recomputed) + gradients);
      below += narrow ? aligned(s.stream / 2) : s.stream;
    }
  }

  // Any two neighbouring chunks have more rows than the limit.
  const int64_t chunks = s.split ? 2 * rows / s.shape.chunk_rows + 1 : 1;
  const int64_t tapes = chunks * std::min(limits.taped_layers, model_.layers());
  return s.rope + std::max(peak, below + s.stream + head_peak(work, limits, s)) + padding_ +
         tapes * stages_.tape_tensors * Arena::kAlignment;
}

int64_t Costs::scoring(const Workload& work, const WorkLimits& limits) const {
  const Sizes s = sizes(work, limits);
  int64_t layers = s.shape.chunk_rows * stages_.entry.forward;
  for (int64_t l = 0; l < model_.layers(); ++l) {
    layers = std::max(layers, model_.block(l).mixer->training_bytes(precision_, s.shape).state +
                                  s.shape.chunk_rows * layer_in_team(l, work.learner_team).forward);
  }
  return s.rope + s.stream + padding_ +
         std::max(layers + (s.split ? s.stream : 0),
                  s.head_rows * (row_bytes_ + stages_.head.forward));
}

int64_t Costs::sampling(const Workload& work, const WorkLimits& limits) const {
  const GeneratorLimits g = generator_limits(work, limits);
  int64_t widest = std::max(stages_.entry.forward, row_bytes_);
  for (int64_t l = 0; l < model_.layers(); ++l) {
    widest = std::max(widest, layer_in_team(l, work.sampler_team).forward);
  }
  const int64_t head = g.sequences * row_bytes_ + g.head_rows * stages_.head.forward;
  return model_.rope_bytes(g.positions) + g.prefixes * aligned(row_bytes_) + padding_ +
         std::max(g.rows * (row_bytes_ + widest), head);
}

int64_t Costs::kv_cache(const Workload& work, const WorkLimits& limits) const {
  return ModelCache::bytes(model_, precision_, generator_limits(work, limits));
}

}  // namespace zerodrift
