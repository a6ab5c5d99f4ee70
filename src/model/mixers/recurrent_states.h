// What a recurrent mixer remembers: a state of fixed size for each sequence, in FP32.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "model/mixers/mixer.h"
#include "ops/recurrences.h"

namespace zerodrift {

// A state is one part for each recurrent op of the mixer.
class StateLayout {
 public:
  explicit StateLayout(const std::vector<int64_t>& part_sizes);

  size_t parts() const { return parts_.size(); }
  int64_t size() const { return size_; }
  int64_t bytes() const { return size_ * size_of(DType::kFloat32); }
  Tensor part(const Tensor& state, size_t index) const { return state.elements(parts_[index]); }

 private:
  std::vector<Range> parts_;
  int64_t size_ = 0;
};

// What a recurrent mixer asks of its state, in generation and in training alike.
class RecurrentStates {
 public:
  virtual ~RecurrentStates() = default;
  virtual ScanRows locate(const TokenRows& rows, size_t part) = 0;
};

// In generation each sequence number has one state, which every pass overwrites.
class StatePool : public SequenceCache, public RecurrentStates {
 public:
  StatePool(Device& device, const StateLayout& layout, int64_t sequences);

  void fork(int32_t parent, int32_t child) override;
  bool reserve(int32_t sequence, Range positions) override;
  void release(int32_t /*sequence*/) override {}
  ScanRows locate(const TokenRows& rows, size_t part) override;

 private:
  Tensor state_of(int32_t sequence) const { return states_.slice({sequence, sequence + 1}); }

  Device& device_;
  StateLayout layout_;
  Tensor states_;
};

// In training a state is kept wherever later rows start from it: at the end of a prompt, and where
// a chunk ends within a sequence. None is overwritten, so chunks can run again in any order.
class BatchStates : public MixerState, public RecurrentStates {
 public:
  // `sequences` must outlive this.
  BatchStates(Device& device, const StateLayout& layout, std::span<const BatchSequence> sequences);

  static TrainingBytes bytes(const StateLayout& layout, const BatchShape& shape);
  ScanRows locate(const TokenRows& rows, size_t part) override;

 private:
  struct Kept {
    Tensor state;
    std::vector<GradientSlot> gradients;  // by part
  };

  // The state after this many positions, of which `sequence` has the last.
  const Kept& kept(int32_t sequence, int64_t length);

  Device& device_;
  StateLayout layout_;
  std::span<const BatchSequence> sequences_;
  Tensor zeros_;
  std::map<std::pair<int32_t, int64_t>, Kept> kept_;
};

}  // namespace zerodrift
