#include "plan/costs.h"

#include <algorithm>

#include "autograd/whole_chains.h"
#include "generate/sequence_state.h"
#include "plan/rank_layout.h"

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
      open_(model.layers() + 1),
      waiting_(model.layers() + 1),
      row_bytes_(model.spec().hidden * kFloat),
      padding_(stages_.most_tensors * Arena::kAlignment) {
  for (ParameterId id = 0; id < std::ssize(model.parameters()); ++id) {
    const Parameter& parameter = model.parameters()[id];
    if (!parameter.trained || (id == model.embedding() && id != model.head())) continue;
    const int64_t stage = parameter.layer >= 0 ? parameter.layer : model.layers();
    trained_[stage] += aligned(parameter.size() * kFloat);
    const auto operands = [&](int64_t count) {
      int64_t bytes = 0;
      for (const int64_t width : {parameter.rows, parameter.cols}) {
        const Tensor rows({}, count, width);
        bytes += aligned(rows.bytes()) + (device.stages_operands() ? staged_bytes(rows) : 0);
      }
      return bytes;
    };
    if (WholeChains::holds_rows_of(parameter.rows, parameter.cols)) {
      open_[stage] += operands(kChainLength);
      continue;
    }
    open_[stage] += aligned(parameter.size() * kFloat);
    if (device.uses_tensor_cores() && parameter.is_matrix()) waiting_[stage] += operands(kMmaDepth);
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

// In bytes for each of the `rows` in a rank's own chunk. At worst its experts work on a full round
// of the team's rows, and it holds those as they arrive and as they leave.
StageCost Costs::layer_in_team(int64_t layer, int64_t team, int64_t rows,
                               const WorkLimits& limits) const {
  const StageCost& alone = stages_.layers[layer];
  const MoeSpec* moe = model_.spec().layers[layer].moe();
  if (team == 1 || moe == nullptr) return alone;
  const int64_t round = std::min(team * rows, kChunksPerExpertRound * limits.chunk_rows);
  const auto scaled = [&](int64_t bytes) { return ceil_div(bytes * round, rows); };
  const int64_t travelling = 2 * moe->router.active * row_bytes_;
  // The tape holds the rows that arrive. Going back, later rounds run again on an FP32 tape.
  const auto shared = [&](const StageCost::Taped& cost) {
    const int64_t backward = std::max(cost.backward, peak_of(alone.recomputed));
    return StageCost::Taped{scaled(cost.forward + travelling), scaled(cost.tape) + travelling,
                            scaled(backward + travelling)};
  };
  return {scaled(alone.forward + travelling), shared(alone.recomputed), shared(alone.kept)};
}

// What the head's backward pass holds besides the residual stream.
int64_t Costs::head_peak(const Workload& work, const WorkLimits& limits, const Sizes& s) const {
  int64_t carried = work.sharded ? trained_.back() : 0;
  if (work.pack_groups() * work.group_tokens() > limits.head_rows) {
    carried =
        trained_.back() + (limits.head_rows >= kChainLength ? 0 : open_.back()) + waiting_.back();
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
  const bool has_partials = work.sharded || (s.split && rows > kChainLength);
  // A team's rounds cut packs too.
  const bool has_open_chains = s.split || work.learner_team > kChunksPerExpertRound;

  const auto [inner, outer] = work.transfers;
  int64_t below = 0;  // saved by the layers below the one at work
  int64_t peak =
      s.stream + s.shape.chunk_rows * peak_of(stages_.entry.recomputed) + second_stream + outer;
  for (int64_t l = 0; l < model_.layers(); ++l) {
    const StageCost layer = layer_in_team(l, work.learner_team, s.shape.chunk_rows, limits);
    const TrainingBytes mixer = model_.block(l).mixer->training_bytes(precision_, s.shape);
    const int64_t common = below + mixer.state + second_stream;
    const int64_t gradients = mixer.gradient + (has_partials ? trained_[l] : 0) +
                              (has_open_chains ? open_[l] + waiting_[l] : 0);
    int64_t forward = common + s.stream;
    int64_t backward = common + gradients;
    if (l >= model_.layers() - limits.taped_layers) {
      // A BF16 tape has its own copy of the input, so the FP32 one goes after the forward pass.
      const int64_t input = narrow ? 0 : s.stream;
      const int64_t other_tapes = (rows - s.shape.chunk_rows) * layer.kept.tape;
      forward += other_tapes + s.shape.chunk_rows * layer.kept.forward;
      backward += other_tapes + input + s.shape.chunk_rows * layer.kept.backward;
      below += input + rows * layer.kept.tape + mixer.state;
    } else {
      const int64_t narrowed = narrow ? aligned(s.stream / 2) : 0;
      // It holds its output's gradient while it runs forward again.
      const int64_t waiting = s.split ? 0 : s.stream;
      forward += narrowed + s.shape.chunk_rows * layer.forward;
      backward += s.stream + waiting + s.shape.chunk_rows * peak_of(layer.recomputed);
      below += narrow ? narrowed : s.stream;
    }
    peak = std::max({peak, forward + (l == model_.layers() - 1 ? outer : inner),
                     backward + (l == 0 ? outer : inner)});
  }

  // Any two neighbouring chunks have more rows than the limit.
  const int64_t chunks = s.split ? 2 * rows / s.shape.chunk_rows + 1 : 1;
  const int64_t tapes = chunks * std::min(limits.taped_layers, model_.layers());
  return s.rope + std::max(peak, below + s.stream + head_peak(work, limits, s) + outer) + padding_ +
         tapes * stages_.tape_tensors * Arena::kAlignment;
}

int64_t Costs::scoring(const Workload& work, const WorkLimits& limits) const {
  const Sizes s = sizes(work, limits);
  int64_t layers = s.shape.chunk_rows * stages_.entry.forward;
  for (int64_t l = 0; l < model_.layers(); ++l) {
    const StageCost layer = layer_in_team(l, work.learner_team, s.shape.chunk_rows, limits);
    layers = std::max(layers, model_.block(l).mixer->training_bytes(precision_, s.shape).state +
                                  s.shape.chunk_rows * layer.forward);
  }
  return s.rope + s.stream + padding_ +
         std::max(layers + (s.split ? s.stream : 0),
                  s.head_rows * (row_bytes_ + stages_.head.forward));
}

int64_t Costs::sampling(const Workload& work, const WorkLimits& limits) const {
  const GeneratorLimits g = generator_limits(work, limits);
  int64_t widest = std::max(stages_.entry.forward, row_bytes_);
  for (int64_t l = 0; l < model_.layers(); ++l) {
    widest = std::max(widest, layer_in_team(l, work.sampler_team, g.rows, limits).forward);
  }
  const int64_t head = g.sequences * row_bytes_ + g.head_rows * stages_.head.forward;
  return model_.rope_bytes(g.positions) + g.prefixes * aligned(row_bytes_) + padding_ +
         std::max(g.rows * (row_bytes_ + widest), head);
}

int64_t Costs::kv_cache(const Workload& work, const WorkLimits& limits) const {
  return ModelCache::bytes(model_, precision_, generator_limits(work, limits));
}

}  // namespace zerodrift
