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

struct Var {
  Tensor value;
  GradientSlot gradient;  // null unless a tape is recording
  // Set by a cheap op whose inputs the tape holds anyway: a backward step that needs the value
  // keeps this instead.
  std::function<Tensor()> remake;

  std::function<Tensor()> recipe() const {
    return remake ? remake : [held = value] { return held; };
  }
};

// The backward steps of the ops run so far.
class Tape {
 public:
  void record(std::function<void()> step) { steps_.push_back(std::move(step)); }

  // Runs the steps in reverse, freeing what each one held.
  void backward() {
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  }

 private:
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

class ExpertExchange;

// What every op needs. The sampler's pass and the learner's differ only in the tape.
struct Pass {
  Device& device;
  const Weights& weights;
  Precision precision;
  Segments segments;
  Tape* tape = nullptr;
  Gradients* gradients = nullptr;
  ExpertExchange* experts = nullptr;  // if other ranks hold some of them

  Var track(Tensor value) const {
    return {std::move(value), tape != nullptr ? std::make_shared<Tensor>() : nullptr};
  }

  // The output of make(), which can be made again on the way back.
  template <class Make>
  Var track_remade(const Make& make) const {
    Var made = track(make());
    if (tape != nullptr) made.remake = make;
    return made;
  }

  // Records step(pass, dy), with dy the gradient of `output`.
  template <class Step>
  void on_backward(const Var& output, Step step) const {
    if (tape == nullptr) return;
    tape->record(
        [pass = *this, slot = output.gradient, step = std::move(step)] { step(pass, take(slot)); });
  }

  // A value's uses add up in the order that the tape reaches them.
  void add_gradient(const GradientSlot& slot, Tensor gradient) const {
    if (*slot) {
      const Tensor sum = gradient.shared() ? device.empty_like(gradient) : gradient;
      device.add(*slot, 1, gradient, sum, Precision::kFloat32);
      gradient = sum;
    }
    *slot = std::move(gradient);
  }

  static Tensor take(const GradientSlot& slot) {
    ZD_CHECK(slot && *slot);
    return std::exchange(*slot, Tensor());
  }
};

}  // namespace zerodrift
