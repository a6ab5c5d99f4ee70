#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "autograd/gradients.h"

namespace zerodrift {

// Where a value's gradient collects. It is apart from the value, so that a backward step keeps
// alive only the values that it reads.
using GradientSlot = std::shared_ptr<Tensor>;

// Gives a backward step a value of the forward pass, in FP32.
using Saved = std::function<Tensor()>;

// An activation. Everything after `precision` is null unless a tape is recording.
struct Var {
  Tensor value;
  Precision precision = Precision::kFloat32;  // that the value has been rounded to
  GradientSlot gradient;
  std::shared_ptr<Tensor> narrow_copy;  // one for all the steps that save this value in BF16
  Saved recompute;                      // set by a cheap op whose inputs the tape holds anyway
};

// The backward steps of the ops run so far.
class Tape {
 public:
  // With kBfloat16, values that are rounded to BF16 are saved in it. That halves them, and pays
  // unless the tape is run at once.
  explicit Tape(DType saved_dtype = DType::kFloat32) : saved_dtype_(saved_dtype) {}

  DType saved_dtype() const { return saved_dtype_; }
  void record(std::function<void()> step) { steps_.push_back(std::move(step)); }

  // Runs the steps in reverse, freeing what each one held.
  void backward() {
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  }

 private:
  DType saved_dtype_;
  std::vector<std::function<void()>> steps_;
};

// Rows that share a weight: all of them for a dense layer, or one expert's.
struct Segment {
  int32_t expert = 0;  // added to a ParameterId
  Range rows;
  std::vector<RowRun> runs;  // counted from the segment's first row
};

using Segments = std::shared_ptr<const std::vector<Segment>>;

inline Segments one_segment(int64_t rows, std::vector<RowRun> runs) {
  return std::make_shared<const std::vector<Segment>>(1, Segment{0, {0, rows}, std::move(runs)});
}

// What every op needs. The generator's pass and the learner's differ only in the tape.
struct Pass {
  Device& device;
  const Weights& weights;
  Precision precision;
  Segments segments;
  Tape* tape = nullptr;
  Gradients* gradients = nullptr;
  // In place of `segments`, for rows that only the device has sorted by expert; see SortedSlots.
  Tensor expert_offsets;

  // An op's output, which is rounded to the pass's precision unless another is given.
  Var track(Tensor value) const { return track(std::move(value), precision); }
  Var track(Tensor value, Precision rounded) const;

  // Keeps the value for a backward step. An absent value comes back absent.
  Saved save(const Var& var) const;
  // The same, but a value that is cheap to compute again is not kept.
  Saved save_or_recompute(const Var& var) const {
    return var.recompute ? var.recompute : save(var);
  }

  // Records step(pass, dy), with dy the gradient of `output`.
  template <class Step>
  void on_backward(const Var& output, Step step) const {
    if (tape == nullptr) return;
    tape->record(
        [pass = *this, slot = output.gradient, step = std::move(step)] { step(pass, take(slot)); });
  }

  // A value's uses add up in the order that the tape reaches them.
  void add_gradient(const GradientSlot& slot, Tensor gradient) const;
  // A vector parameter's gradient gains the column sums of `terms`, which has a row for each row.
  void add_column_sums(ParameterId vector, const Tensor& terms) const;
  // Empties the slot, which must hold a gradient.
  static Tensor take(const GradientSlot& slot);
};

}  // namespace zerodrift
