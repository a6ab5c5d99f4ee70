#pragma once

#include <memory>
#include <vector>

#include "executor/expert_rounds.h"
#include "executor/worker_context.h"
#include "ops/experts.h"

namespace zerodrift {

// Expert parallelism, among ranks that hold one set of experts between them. Rows travel to their
// expert's rank and back, and none is dropped. Collective, forward and backward.
//
// A rank takes its rows in rounds of a fixed size, and even routing needs one. Only that round
// keeps its tape. The backward pass sends any other's rows again and recomputes it, so lopsided
// routing costs time and not memory.
class ExpertAllToAll : public ExpertDispatcher {
 public:
  ExpertAllToAll(const WorkerContext& context, Range ranks);

  // Sizes this rank's rounds for work under these limits.
  void set_limits(const WorkLimits& limits);

  Var apply(const Pass& by_expert, const Var& sorted, const Experts& experts) override;

  const ProcessGroup& ranks() const { return ranks_; }
  int64_t take_bytes_sent() { return transport_.take_bytes_sent(); }

 private:
  // A round's way through this rank's experts.
  struct Trace {
    Tape tape;
    GradientSlot input;
    GradientSlot output;
  };

  std::vector<ExpertRound> agree_on_rounds(const std::vector<Segment>& sorted) const;
  // Records into `trace`, unless that is null.
  Tensor run_round(Pass pass, const Experts& experts, const ExpertRound& round, const Var& sorted,
                   Trace* trace);
  // Rows travel in the type that `sorted` has, and are worked on in FP32.
  Tensor to_experts(const ExpertRound& round, const Tensor& sorted);
  void from_experts(const ExpertRound& round, Tensor worked, const Tensor& sorted);
  Tensor gathered(const Tensor& source, Indices rows) const;
  void transfer(const Tensor& source, std::span<const Range> from, const Tensor& target,
                std::span<const Range> to);

  ProcessGroup ranks_;
  TensorTransport transport_;
  Device& device_;
  int64_t active_experts_;
  int64_t capacity_ = 0;
};

}  // namespace zerodrift
