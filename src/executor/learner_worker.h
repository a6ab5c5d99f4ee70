#pragma once

#include <memory>
#include <optional>

#include "executor/expert_all_to_all.h"
#include "executor/messages.h"
#include "executor/sharded_gradients.h"
#include "executor/stage_weights.h"
#include "learn/adamw.h"

namespace zerodrift {

// The part of a worker that scores, takes gradients and holds the optimizer's state.
class LearnerWorker {
 public:
  // TryUpdate leaves its update in `pending`.
  LearnerWorker(const WorkerContext& context, PreparedUpdate& pending,
                const Preemption& preemption);

  rpc::Done handle(const rpc::BeginRun& message);
  rpc::Done handle(const rpc::EndRun& message);
  rpc::Done handle(const rpc::SyncReference& message);
  LearnerOutput handle(const rpc::Score& message);
  rpc::Learn::Reply handle(const rpc::Learn& message);
  std::vector<double> handle(const rpc::MeasureGradient& message);
  std::vector<double> handle(const rpc::TryUpdate& message);
  WrittenFiles handle(const rpc::WriteMoments& message);
  rpc::Done handle(const rpc::ReadMoments& message);
  void count_traffic(rpc::CountTraffic::Reply& sent);

 private:
  std::vector<NamedTensor> saved_state() const;
  WorkLimits own_limits(WorkLimits limits) const;
  std::vector<MicroBatchPlan> own_share(std::span<const MicroBatchPlan> all,
                                        std::span<const TrajectoryGroup> groups,
                                        const WorkLimits& limits) const;
  Runtime runtime(StageWeights& weights, const WorkLimits& limits, const StopFlag* stop);

  WorkerContext context_;
  PreparedUpdate& pending_;
  const Preemption& preemption_;
  TensorTransport weight_transport_;
  TensorTransport gradient_transport_;
  std::optional<ExpertAllToAll> learner_experts_;  // if the learners split the experts
  std::optional<KlReference> reference_;
  std::unique_ptr<Gradients> gradients_;
  bool gradients_clear_ = true;
  std::optional<AdamW> optimizer_;
};

}  // namespace zerodrift
