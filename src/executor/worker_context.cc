#include "executor/worker_context.h"

namespace zerodrift {

WorkerContext::Admission WorkerContext::admit(int64_t bytes) const {
  const int64_t leased = MemoryPlan::with_gaps(bytes);
  return {plan.limits, policy.budget().acquire(leased), leased};
}

WorkerContext::Admission WorkerContext::admit(Task task, const LimitOverrides& overrides,
                                              const Workload& work) const {
  MemoryBudget& budget = policy.budget();
  while (true) {
    int64_t resident = budget.resident();
    // The call may come from a tool, so it fits in beside the episodes' memory if it can.
    MemoryBudget::Pinned pinned = budget.pinned();
    MemoryPlan own = planner->inference(task, overrides, work, resident + pinned.bytes, plan);
    if (pinned.by_this_thread)
      own.check("; the episodes that wait for this call hold a part of it");
    if (!own.fits()) {
      pinned = {};
      resident = budget.settled_resident();
      own = planner->inference(task, overrides, work, resident, plan);
    }
    own.check();
    const int64_t bytes = own.peak() - plan.untracked() - resident - pinned.bytes;
    MemoryBudget::Lease lease = budget.acquire(bytes);
    // During the wait, a run may have begun and taken memory for good.
    if (budget.resident() <= resident) return {own.limits, std::move(lease), bytes};
  }
}

}  // namespace zerodrift
