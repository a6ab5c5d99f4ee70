// The weights that a learner computes with.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "executor/kl_reference.h"

namespace zerodrift {

// The live version or the KL reference, for one call of the learner. What this rank does not keep
// is gathered from its owners a stage at a time, and dropped when the next stage begins. While one
// stage runs, another thread gathers the next.
class StageWeights {
 public:
  // Holds the live version, unless it is given a `reference`. `transport` must have a channel of
  // its own.
  StageWeights(const WorkerContext& context, TensorTransport& transport,
               const KlReference* reference);

  const Snapshot& snapshot() const { return working_ ? *working_ : resident_; }
  // Collective among the learners. If `next` is given, it is the next other stage to be entered.
  void enter(int64_t stage, std::optional<int64_t> next);

 private:
  struct Gathered {
    std::vector<ParameterId> ids;
    Weights weights;  // by ParameterId
  };

  std::future<Gathered> start_gathering(int64_t stage) const;
  // `sources` are by ParameterId.
  Gathered gather(std::span<const ParameterId> ids, std::span<const Tensor> sources) const;

  const WorkerContext& context_;
  TensorTransport& transport_;
  const KlReference* reference_;
  std::shared_ptr<const Snapshot> live_;
  const Snapshot& resident_;
  std::optional<Snapshot> working_;  // absent in one process, which has nothing to gather
  std::optional<int64_t> stage_;
  std::vector<ParameterId> gathered_;
  std::optional<int64_t> next_stage_;
  std::future<Gathered> next_;  // last, since its thread uses the others until it is destroyed
};

}  // namespace zerodrift
