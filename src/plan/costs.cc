#include "plan/costs.h"

#include <algorithm>

#include "plan/counting_device.h"

namespace zerodrift {
namespace {

// Runs stages on one tile of rows. Everything that they allocate is in proportion to the rows.
class Probe {
 public:
  explicit Probe(const Model& model)
      : gradients_(device_, model.parameters(), kNoParameter),
        rope_table_(model.rope_table(device_, 1)),
        input_(device_.empty(kQueryTile, model.spec().hidden)) {
    for (const Parameter& parameter : model.parameters()) {
      Weight& weight = weights_.emplace_back();
      weight.matrix.outputs = parameter.rows;
      weight.matrix.inputs = parameter.cols;
      if (!parameter.is_matrix()) weight.vector = device_.empty(1, parameter.cols);
    }
    rows_.append(std::vector<int32_t>(kQueryTile), 0, &page_);
    // The keys and their gradients are counted apart, so they are made here.
    const Tensor sums =
        device_.empty(kQueryTile, model.spec().heads.kv_heads * model.spec().heads.head_dim);
    keys_ = {model.empty_cache(device_, 1),
             std::make_shared<LayerKeys::Sums>(LayerKeys::Sums{kQueryTile, sums, sums})};
  }

  LayerContext context() const { return {rows_, rope_table_, keys_}; }

  // The most that any stage measured so far has held at once.
  int64_t most_tensors() const { return device_.most_buffers() - device_.buffers(); }

  // With `in_place`, the output becomes its own gradient.
  template <class Stage, class Run>
  Stage measure(const Run& run, bool in_place = false) {
    const int64_t base = device_.memory_use().live;
    const auto per_row = [&](int64_t bytes) { return ceil_div(bytes - base, kQueryTile); };
    Pass pass{device_, weights_, Precision::kFloat32, one_segment(kQueryTile, {{{0, kQueryTile}}})};
    Stage stage;
    device_.reset_peak();
    run(pass, Var{input_});
    stage.forward = per_row(device_.memory_use().peak);

    Tape tape;
    pass.tape = &tape;
    pass.gradients = &gradients_;
    Var y = run(pass, pass.track(input_));
    const Tensor shape({}, y.value.rows(), y.value.cols());
    if (in_place) *y.gradient = y.value;
    y.value = {};
    stage.tape = per_row(device_.memory_use().live);
    if (!in_place) *y.gradient = device_.empty_like(shape);
    tape.backward();
    stage.backward = per_row(device_.memory_use().peak);
    return stage;
  }

 private:
  CountingDevice device_;
  Gradients gradients_;
  Weights weights_;
  Tensor rope_table_;
  Tensor input_;
  int32_t page_ = 0;
  TokenRows rows_;
  LayerKeys keys_;
};

int64_t aligned(int64_t bytes) { return round_up(bytes, Arena::kAlignment); }

}  // namespace

Costs::Costs(const Model& model)
    : model_(model),
      row_bytes_(model.spec().hidden * kFloat),
      page_bytes_(model.spec().heads.page_floats() * kFloat),
      rope_bytes_(2 * std::ssize(model.spec().rope.frequencies) * kFloat) {
  Probe probe(model);
  entry_ =
      probe.measure<Stage>([&](const Pass& pass, const Var& x) { return model.enter(pass, x); });
  for (int64_t l = 0; l < model.layers(); ++l) {
    layers_.push_back(probe.measure<Stage>(
        [&](const Pass& pass, const Var& x) { return model.layer(pass, l, x, probe.context()); }));
  }
  head_ = probe.measure<Stage>(
      [&](const Pass& pass, const Var& x) { return model.logits(pass, x); }, true);
  padding_ = probe.most_tensors() * Arena::kAlignment;
  for (ParameterId id = 0; id < std::ssize(model.parameters()); ++id) {
    const Parameter& parameter = model.parameters()[id];
    if (!parameter.trained || (id == model.embedding() && id != model.head())) continue;
    (parameter.layer >= 0 ? layers_[parameter.layer] : head_).trained +=
        aligned(parameter.size() * kFloat);
  }
}

// Of the largest micro-batch.
struct Costs::Sizes {
  int64_t rows;
  int64_t chunk_rows;
  int64_t tokens;
  int64_t head_rows;
  int64_t stream;  // bytes of the residual stream
  int64_t keys;    // bytes of one layer's keys and values
  int64_t rope;
  bool split;
};

Costs::Sizes Costs::sizes(const Workload& work, const WorkLimits& limits) const {
  const int64_t groups = std::min(limits.merged_groups, work.groups);
  const bool feeds_last = work.balanced && model_.spec().moe.router.experts > 0;
  const int64_t fed = work.completion_length - (feeds_last ? 0 : 1);
  const int64_t group_rows = work.prompt_length + work.generations * fed;
  const int64_t rows = std::max(group_rows, std::min(groups * group_rows, limits.chunk_rows));
  const int64_t tokens = std::min(rows + groups * work.generations, groups * work.group_tokens());
  return {.rows = rows,
          .chunk_rows = std::min(rows, limits.chunk_rows),
          .tokens = tokens,
          .head_rows = std::min(tokens, limits.head_rows),
          .stream = aligned(rows * row_bytes_),
          .keys = groups * most_pages(work.prompt_length, fed, 1, work.generations) * page_bytes_,
          .rope = (work.prompt_length + work.completion_length) * rope_bytes_,
          .split = rows > limits.chunk_rows};
}

// At worst a rank works on its whole team's rows, and holds them as they arrive and as they leave.
Costs::Stage Costs::layer_in_team(int64_t layer, int64_t team) const {
  const Stage& alone = layers_[layer];
  if (team == 1 || !model_.spec().layers[layer].sparse) return alone;
  const int64_t travelling = 2 * model_.spec().moe.router.active * row_bytes_;
  return {team * (alone.forward + travelling), team * alone.tape + travelling,
          team * (alone.backward + travelling), alone.trained};
}

int64_t Costs::widest_forward(int64_t team) const {
  int64_t widest = entry_.forward;
  for (int64_t l = 0; l < model_.layers(); ++l)
    widest = std::max(widest, layer_in_team(l, team).forward);
  return widest;
}

int64_t Costs::learning(const Workload& work, const WorkLimits& limits) const {
  const Sizes s = sizes(work, limits);
  const int64_t key_gradients = s.rows * page_bytes_ / kPageSize;
  // A split group carries an open chain, and a partial once a chain is full. It also keeps the
  // stream's gradient whole.
  const int64_t carries = work.sharded || s.rows > kChainLength ? 2 : 1;
  const auto splitting = [&](const Stage& stage) {
    if (s.split) return carries * stage.trained + s.stream;
    return work.sharded ? stage.trained : 0;
  };

  int64_t kept = 0;  // by the layers below the one at work
  int64_t peak = s.stream + s.chunk_rows * entry_.backward + (s.split ? s.stream : 0);
  for (int64_t l = 0; l < model_.layers(); ++l) {
    const Stage layer = layer_in_team(l, work.learner_team);
    const bool taped = l >= model_.layers() - limits.taped_layers;
    const int64_t other_tapes = taped ? (s.rows - s.chunk_rows) * layer.tape : 0;
    kept += s.stream;
    // A recomputed layer holds its output's gradient while it runs forward again.
    const int64_t waiting = taped || s.split ? 0 : s.stream;
    peak = std::max(peak, kept + other_tapes + s.chunk_rows * layer.backward + s.keys +
                              key_gradients + waiting + splitting(layer));
    if (taped) kept += s.rows * layer.tape + s.keys;
    if (!taped && work.narrow) kept -= s.stream - round_up(s.rows, kRowLanes) * row_bytes_ / 2;
  }

  int64_t carried = work.sharded ? head_.trained : 0;
  if (work.group_tokens() > limits.head_rows) {
    carried = head_.trained * (limits.head_rows >= kChainLength ? 1 : 2);
  }
  const int64_t head =
      s.tokens * row_bytes_ + s.head_rows * (row_bytes_ + head_.backward) + carried;
  // Any two neighbouring chunks have more rows than the limit.
  const int64_t chunks = s.split ? 2 * s.rows / s.chunk_rows + 1 : 1;
  const int64_t tapes = chunks * std::min(limits.taped_layers, model_.layers());
  return s.rope + std::max(peak, kept + s.stream + head) + (tapes + 1) * padding_;
}

int64_t Costs::scoring(const Workload& work, const WorkLimits& limits) const {
  const Sizes s = sizes(work, limits);
  const int64_t layer =
      s.keys + s.chunk_rows * widest_forward(work.learner_team) + (s.split ? s.stream : 0);
  return s.rope + s.stream + padding_ + std::max(layer, s.head_rows * (row_bytes_ + head_.forward));
}

int64_t Costs::sampling(const Workload& work, const WorkLimits& limits) const {
  const int64_t running =
      std::min(limits.running_sequences, work.sampled_groups * work.generations);
  const int64_t rows =
      std::min(limits.chunk_rows, std::max(running, work.sampled_groups * work.prompt_length));
  const int64_t layer = rows * (row_bytes_ + widest_forward(work.sampler_team));
  const int64_t head = std::min(running, limits.head_rows) * (row_bytes_ + head_.forward);
  const int64_t last_rows =
      (running + std::min(running + 1, work.sampled_groups)) * aligned(row_bytes_);
  return (work.prompt_length + work.completion_length) * rope_bytes_ + last_rows + padding_ +
         std::max(layer, head);
}

int64_t Costs::kv_cache(int64_t pages) const { return pages * page_bytes_ * model_.layers(); }

}  // namespace zerodrift
