#pragma once

#include <optional>

#include "executor/messages.h"
#include "executor/worker_context.h"

namespace zerodrift {

// The part of a worker that changes its master weights and publishes versions.
class WeightsWorker {
 public:
  // CommitUpdate applies whatever has been left in `pending`.
  WeightsWorker(const WorkerContext& context, PreparedUpdate& pending);

  Claims handle(const rpc::ListLoaded& message);
  Claims handle(const rpc::TryRestore& message);
  rpc::Done handle(const rpc::ReserveVersion& message);
  Claims handle(const rpc::CommitUpdate& message);
  rpc::StageVersion::Reply handle(const rpc::StageVersion& message);
  rpc::Done handle(const rpc::SwitchVersion& message);
  WrittenFiles handle(const rpc::WriteModelShard& message);
  std::vector<float> handle(const rpc::FetchWeights& message);
  void count_traffic(rpc::CountTraffic::Reply& sent);

 private:
  WorkerContext context_;
  PreparedUpdate& pending_;
  TensorTransport publication_transport_;
  std::vector<ParameterId> changed_;  // on any rank, in the version being published
  std::optional<Publication> publication_;
};

}  // namespace zerodrift
