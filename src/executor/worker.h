#pragma once

#include "executor/learner_worker.h"
#include "executor/sampler_worker.h"
#include "executor/weights_worker.h"

namespace zerodrift {

// One process's share of the policy and of the work. It handles messages, and has no loop of its
// own.
class Worker {
 public:
  // `pending` is where an update waits between being checked and being committed.
  Worker(const WorkerContext& context, PreparedUpdate& pending)
      : context_(context),
        sampler_(context, preemption_),
        learner_(context, pending, preemption_),
        weights_(context, pending) {}

  Preemption& preemption() { return preemption_; }

  // Passes the message to the part that has a handle() for it.
  template <class Message>
  typename Message::Reply handle(const Message& message) {
    if constexpr (requires { sampler_.handle(message); }) {
      return sampler_.handle(message);
    } else if constexpr (requires { learner_.handle(message); }) {
      return learner_.handle(message);
    } else {
      return weights_.handle(message);
    }
  }
  static int handle(const rpc::FindFile& message);
  rpc::CountTraffic::Reply handle(const rpc::CountTraffic& message);
  rpc::PollStop::Reply handle(const rpc::PollStop& message);

  // handle(), for the message that has this place in rpc::Messages, from bytes to bytes.
  Bytes handle_encoded(size_t index, std::span<const std::byte> message);
  // Whether other ranks wait for this one during that message, so that a failure must end the job.
  bool is_collective(size_t index) const;

 private:
  WorkerContext context_;
  Preemption preemption_;  // of the learner by the sampler
  SamplerWorker sampler_;
  LearnerWorker learner_;
  WeightsWorker weights_;
};

}  // namespace zerodrift
