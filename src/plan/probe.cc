#include "plan/probe.h"

#include <algorithm>

#include "plan/counting_device.h"

namespace zerodrift {
namespace {

// Runs stages on one tile of rows. Everything that they allocate is in proportion to the rows.
class Probe {
 public:
  Probe(const Model& model, const Device& device, Precision precision)
      : model_(model),
        precision_(precision),
        device_(device),
        gradients_(device_, model.parameters(), kNoParameter),
        rope_(model.rope_tables(device_, 1)),
        input_(device_.empty(kQueryTile, model.spec().hidden)) {
    for (const Parameter& parameter : model.parameters()) {
      Weight& weight = weights_.emplace_back();
      weight.matrix.outputs = parameter.rows;
      weight.matrix.inputs = parameter.cols;
      if (!parameter.is_matrix()) weight.vector = device_.empty(1, parameter.cols);
    }
    rows_.append(0, 0, std::vector<int32_t>(kQueryTile));
  }

  int64_t most_tensors() const { return device_.most_buffers() - device_.buffers(); }
  int64_t tape_tensors() const { return tape_tensors_; }

  StageCost measure_layer(int64_t index) {
    const Block& block = model_.block(index);
    const auto state = block.mixer->make_training_state(device_, precision_, {&sequence_, 1});
    const Transform layer = [&](const Pass& pass, const Var& x) {
      return block.forward(pass, x, {{rows_, *state, rope_}});
    };
    // The state is counted apart, so a first run lets it allocate all that it will.
    measure_taped(layer, DType::kFloat32, false);
    return measure(layer);
  }

  // With `in_place`, the output becomes its own gradient.
  StageCost measure(const Transform& stage, bool in_place = false) {
    const int64_t base = start();
    stage(pass(), pass().track(input_));
    const int64_t forward = per_row(device_.memory_use().peak - base);
    return {forward, measure_taped(stage, DType::kFloat32, in_place),
            measure_taped(stage, dtype_for(precision_), in_place)};
  }

 private:
  static int64_t per_row(int64_t bytes) { return ceil_div(bytes, kQueryTile); }

  Pass pass() {
    return {device_, weights_, precision_, one_segment(kQueryTile, {{{0, kQueryTile}}})};
  }

  int64_t start() {
    device_.reset_peak();
    return device_.memory_use().live;
  }

  StageCost::Taped measure_taped(const Transform& stage, DType saved_dtype, bool in_place) {
    const int64_t base = start();
    const int64_t buffers = device_.buffers();
    Tape tape(saved_dtype);
    Pass taping = pass();
    taping.tape = &tape;
    taping.gradients = &gradients_;
    Var y = stage(taping, taping.track(input_));
    const Tensor shape({}, y.value.rows(), y.value.cols());
    const GradientSlot dy = y.gradient;
    if (in_place) *dy = y.value;
    y = {};
    tape_tensors_ = std::max(tape_tensors_, device_.buffers() - buffers);
    StageCost::Taped cost{per_row(device_.memory_use().peak - base), per_row(start() - base)};
    if (!in_place) *dy = device_.empty_like(shape);
    tape.backward();
    cost.backward = per_row(device_.memory_use().peak - base);
    return cost;
  }

  const Model& model_;
  Precision precision_;
  CountingDevice device_;
  Gradients gradients_;
  Weights weights_;
  RopeTables rope_;
  Tensor input_;
  BatchSequence sequence_{{0, kQueryTile}};
  TokenRows rows_;
  int64_t tape_tensors_ = 0;
};

}  // namespace

StageCosts::StageCosts(const Model& model, const Device& device, Precision precision) {
  Probe probe(model, device, precision);
  entry = probe.measure(std::bind_front(&Model::enter, &model));
  for (int64_t l = 0; l < model.layers(); ++l) layers.push_back(probe.measure_layer(l));
  head = probe.measure(std::bind_front(&Model::logits, &model), true);
  most_tensors = probe.most_tensors();
  tape_tensors = probe.tape_tensors();
}

}  // namespace zerodrift
