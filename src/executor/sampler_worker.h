#pragma once

#include <optional>

#include "executor/expert_all_to_all.h"
#include "executor/messages.h"
#include "executor/worker_context.h"

namespace zerodrift {

// The part of a worker that generates.
class SamplerWorker {
 public:
  // `preemption` is active while the run's episodes have tokens to sample.
  SamplerWorker(const WorkerContext& context, Preemption& preemption);

  SampledGroups handle(const rpc::Sample& message);
  void count_traffic(rpc::CountTraffic::Reply& sent);
  bool shares_experts() const { return sampler_experts_.has_value(); }

 private:
  void serve_experts(const Snapshot& snapshot);
  void run(GroupSampler& sampler, const Snapshot& snapshot, TurnLine* line, Preemption& preemption);

  WorkerContext context_;
  Preemption& preemption_;
  std::optional<ExpertAllToAll> sampler_experts_;  // if the samplers split the experts
};

}  // namespace zerodrift
