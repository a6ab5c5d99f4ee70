// Sampling, scoring and gradients. executor_weights.cc has all that changes the weights,
// executor_files.cc the checkpoints, and executor_reports.cc what ranks tell after a step.
#include "executor/executor.h"

#include <utility>

#include "executor/episode_start.h"
#include "generate/route_margins.h"

namespace zerodrift {

Executor::Executor(const WorkerContext& context) : context_(context), workers_(context_, pending_) {
  together("Trainer", [&] {
    verify_loaded_weights();
    return true;
  });
  if (!context_.plan.service) return;
  service_.emplace(context_.policy, context_.plan, served_length(context_.options),
                   workers_.local().preemption());
}

Service& Executor::service() {
  if (!service_) fail("only rank 0 serves, and only if serve_port or an agent is given");
  return *service_;
}

// Among ranks the learners compute with the master weights, and in one process with a snapshot.
void Executor::check_master_is_live() const {
  if (!context_.alone()) context_.policy.check_published();
}

// A rank takes one message at a time, so a tool that asked one for more would wait for itself.
void Executor::check_ranks_are_free() const {
  if (ranks_in_episodes_) fail("under mpirun, the policy cannot be used while it plays episodes");
}

// The samplers take the prompts in turn.
std::future<SampledGroups> Executor::sample(rpc::Sample request) {
  const Range samplers = context_.layout.samplers();
  const size_t count = request.prompts.size();
  auto replies = workers_.start<rpc::Sample>(samplers, [&](int rank) {
    rpc::Sample own{request.sampling, {}, request.outside, request.broker};
    own.sampling.first_prompt += rank - samplers.begin;
    own.sampling.stride = samplers.size();
    for (size_t g = rank - samplers.begin; g < count; g += samplers.size()) {
      own.prompts.push_back(std::move(request.prompts[g]));
    }
    return own;
  });
  auto result = std::async(std::launch::deferred, [count, replies = std::move(replies)] {
    std::vector<SampledGroups> shares = replies();
    SampledGroups all{shares[0].policy_version, shares[0].weights_digest};
    for (size_t g = 0; g < count; ++g) {
      SampledGroups& share = shares[g % shares.size()];
      ZD_CHECK(share.policy_version == all.policy_version);
      all.groups.push_back(std::move(share.groups[g / shares.size()]));
    }
    return all;
  });
  if (context_.layout.samples(0)) result.wait();
  return result;
}

std::future<SampledGroups> Executor::start_playing(rpc::Sample request, Environment& environment,
                                                   std::function<bool()> cancelled) {
  const ModelSpec& spec = context_.model().spec();
  start_episodes(environment, request.sampling, spec, request.prompts);
  request.sampling.options.park_at_stop = true;
  auto broker = std::make_unique<TurnBroker>(
      environment, spec, context_.communicator,
      TurnBroker::Batch{context_.layout.samplers(), std::ssize(request.prompts),
                        request.sampling.generations},
      std::move(cancelled));
  request.broker = broker.get();
  ranks_in_episodes_ = !context_.alone();
  std::future<SampledGroups> sampled = sample(std::move(request));
  return std::async(std::launch::deferred,
                    [this, broker = std::move(broker), sampled = std::move(sampled)]() mutable {
                      // First, since taking the replies would keep the learners from their work.
                      broker->join();
                      ranks_in_episodes_ = false;
                      sampled.wait();
                      broker->check();
                      return sampled.get();
                    });
}

// Other ranks must have their message before the caller goes on to keep the channel busy.
std::future<SampledGroups> Executor::play(rpc::Sample request,
                                          std::shared_ptr<Environment> environment,
                                          std::function<bool()> cancelled) {
  auto started = std::async(std::launch::deferred, &Executor::start_playing, this,
                            std::move(request), std::ref(*environment), std::move(cancelled));
  if (!context_.alone()) started.wait();
  return std::async(std::launch::deferred,
                    [environment = std::move(environment), started = std::move(started)]() mutable {
                      return started.get().get();
                    });
}

std::future<SampledGroups> Executor::play(rpc::Sample request, std::shared_ptr<Agent> agent,
                                          std::function<bool()> cancelled) {
  return std::async(std::launch::deferred,
                    [this, request = std::move(request), agent = std::move(agent),
                     cancelled = std::move(cancelled)] {
                      return play_agent(*agent, service(), context_.policy.snapshot(),
                                        request.sampling, request.prompts, cancelled);
                    });
}

std::vector<float> Executor::route_margins(const Tokens& tokens) {
  ZD_CHECK(context_.alone());
  check_prompt(tokens, context_.model().spec(), "the sequence");
  const Workload work{.prompt_length = std::ssize(tokens)};
  const auto admission = context_.admit(Task::kGenerate, overrides_of(context_.options), work);
  const auto snapshot = context_.policy.snapshot();
  return zerodrift::route_margins({context_.device(), context_.model(), *snapshot},
                                  generator_limits(work, admission.limits), tokens);
}

std::vector<GroupScores> Executor::score(const rpc::Score& request) {
  check_master_is_live();
  LearnerOutput all;
  for (LearnerOutput& reply : workers_.call(learners(), request)) all.merge(std::move(reply));
  return std::move(all.scores);
}

void Executor::begin_run(bool new_reference) {
  notices_.clear();
  unpacked_.reset();
  if (learners().size() > 1 && !context_.options.pack_tokens) unpacked_.emplace(Unpacked());
  workers_.call(learners(), rpc::BeginRun{new_reference});
}

void Executor::end_run() { workers_.call(learners(), rpc::EndRun{}); }

void Executor::sync_reference() {
  check_master_is_live();
  workers_.call(learners(), rpc::SyncReference{});
}

BackwardResult Executor::forward_backward(TrainingBatch batch) {
  check_master_is_live();
  if (unpacked_) {
    unpacked_ = {std::ssize(batch.groups)};
    for (const TrajectoryGroup& group : batch.groups) {
      unpacked_->rows += MicroBatch::rows_of(group, true);
    }
  }
  const rpc::Learn request{std::move(batch)};
  auto replies = workers_.call(learners(), request);
  LearnerOutput all;
  for (rpc::Learn::Reply& reply : replies) all.merge(std::move(reply.output));
  const auto loss = make_loss(context_.options, context_.model().spec(), request.batch);
  return measure_update(*loss, replies[0].version, std::move(all));
}

}  // namespace zerodrift
