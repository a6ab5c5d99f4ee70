#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "learn/adamw.h"
#include "ranks/expert_team.h"
#include "ranks/orders.h"
#include "ranks/sharded_gradients.h"

namespace zerodrift {

// One rank's share of the state, and its part in each order.
class Rank {
 public:
  // The limits for sampling outside the run's own workload.
  using SamplerPlan = std::function<WorkLimits(const Options&, std::span<const Group>)>;

  Rank(Communicator& communicator, const RankLayout& layout, PolicyStore& policy,
       const Options& options, const WorkLimits& limits, SamplerPlan plan_sampler);

  Bytes execute(Order order, std::span<const std::byte> arguments);
  // Whether other ranks wait for this one during the order, so that a failure must end the job.
  bool needs_others(Order order) const;

 private:
  class Colleagues;

  Bytes sample(std::span<const std::byte> arguments);
  Bytes score(std::span<const std::byte> arguments);
  Bytes learn(std::span<const std::byte> arguments);
  Claims stage();
  void begin_run();
  Claims restore(const Path& folder);
  Claims own_claims();

  Communicator& communicator_;
  int rank_;
  const RankLayout& layout_;
  PolicyStore& policy_;
  Device& device_;
  const Model& model_;
  const Options& options_;
  WorkLimits limits_;
  SamplerPlan plan_sampler_;
  std::vector<ParameterId> owned_;  // of the trained parameters

  Courier gatherer_;
  Courier publisher_;
  std::optional<ExpertTeam> learner_experts_;
  std::optional<ExpertTeam> sampler_experts_;

  std::vector<Tensor>
      reference_;  // by ParameterId: the owned master weights that the run began from
  std::optional<ShardedGradients> gradients_;
  bool gradients_clear_ = true;
  std::optional<AdamW> optimizer_;
  PreparedUpdate update_;
  std::optional<Weights> staged_;
};

}  // namespace zerodrift
