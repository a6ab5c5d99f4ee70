#pragma once

#include "comm/process_group.h"
#include "comm/tensor_transport.h"
#include "plan/planner.h"
#include "policy/policy_store.h"

namespace zerodrift {

// What a worker is made of. All of it must outlive the worker.
struct WorkerContext {
  Communicator& communicator;
  const RankLayout& layout;
  PolicyStore& policy;
  const Options& options;
  const MemoryPlan& plan;            // of the run
  const Planner* planner = nullptr;  // for calls from outside the run
  StopFlag* stop = nullptr;

  int rank() const { return communicator.rank(); }
  bool alone() const { return layout.size() == 1; }
  Device& device() const { return policy.device(); }
  const Model& model() const { return policy.model(); }
  TensorTransport transport(Channel channel = Channel::kMain) const {
    return {communicator, device(), options.cuda_aware_mpi.value_or(communicator.is_cuda_aware()),
            channel};
  }

  // What ends the run's own work early. Ranks that wait for each other must all go on to the end.
  const StopFlag* stop_flag() const { return alone() ? stop : nullptr; }

  struct Admission {
    WorkLimits limits;
    MemoryBudget::Lease lease;
    int64_t bytes = 0;  // of the lease
  };
  // Waits for the memory of one of the run's phases, which the plan gives as `bytes`.
  Admission admit(int64_t bytes) const;
  // Plans a call from outside the run, and waits for its memory. Throws InputError if it could not
  // fit even with nothing else at work, or if it would wait for the episodes that made it.
  Admission admit(Task task, const LimitOverrides& overrides, const Workload& work) const;
};

}  // namespace zerodrift
