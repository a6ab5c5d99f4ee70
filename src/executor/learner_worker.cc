#include "executor/learner_worker.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace zerodrift {

LearnerWorker::LearnerWorker(const WorkerContext& context, PreparedUpdate& pending,
                             const Preemption& preemption)
    : context_(context),
      pending_(pending),
      preemption_(preemption),
      weight_transport_(context.transport(Channel::kPrefetch)),
      gradient_transport_(context.transport(Channel::kGradients)) {
  const RankLayout& layout = context.layout;
  if (layout.learns(context.rank()) && layout.learner_parallel() > 1) {
    learner_experts_.emplace(context, layout.learner_team(context.rank()));
  }
}

rpc::Done LearnerWorker::handle(const rpc::BeginRun& message) {
  handle(rpc::EndRun{});
  const Model& model = context_.model();
  const auto lock = context_.policy.lock();
  const int64_t bytes =
      context_.plan.optimizer + (message.new_reference ? context_.plan.part("reference") : 0);
  const auto lease = context_.policy.budget().acquire(bytes, bytes);
  if (context_.alone()) {
    gradients_ =
        std::make_unique<Gradients>(context_.device(), model.parameters(), model.tied_embedding());
  } else {
    gradients_ = std::make_unique<ShardedGradients>(context_, gradient_transport_);
  }
  gradients_clear_ = true;
  std::vector<ParameterId> owned = trained_in_name_order(model.parameters());
  std::erase_if(owned,
                [&](ParameterId id) { return context_.layout.owner(id) != context_.rank(); });
  optimizer_.emplace(context_.device(), model.parameters(), context_.options, owned);
  if (message.new_reference && context_.options.beta != 0) reference_.emplace(context_);
  return {};
}

rpc::Done LearnerWorker::handle(const rpc::EndRun& /*message*/) {
  const auto lock = context_.policy.lock();
  const auto lease = context_.policy.budget().freeing(optimizer_ ? context_.plan.optimizer : 0);
  pending_ = {};
  optimizer_.reset();
  gradients_ = nullptr;
  return {};
}

rpc::Done LearnerWorker::handle(const rpc::SyncReference& /*message*/) {
  reference_.value().sync();
  return {};
}

// Among ranks a micro-batch is one pack, whose partial gradient travels as a whole.
WorkLimits LearnerWorker::own_limits(WorkLimits limits) const {
  if (!context_.alone()) limits.merged_packs = 1;
  return limits;
}

// The learners take the micro-batches in turn, a round at a time. They exchange weights and
// gradients in every stage, so all in a round go backward or none does, and a learner that gets
// nothing runs an empty one. Those that share experts also run equally many chunks.
std::vector<MicroBatchPlan> LearnerWorker::own_share(std::span<const MicroBatchPlan> all,
                                                     std::span<const TrajectoryGroup> groups,
                                                     const WorkLimits& limits) const {
  std::vector<MicroBatchPlan> own;
  while (!all.empty()) {
    int64_t round = 1;
    while (round < std::min(context_.layout.learners().size(), std::ssize(all)) &&
           all[round].backward == all[0].backward) {
      ++round;
    }
    MicroBatchPlan plan = all[std::min<int64_t>(context_.rank(), round - 1)];
    if (context_.rank() >= round) plan.packs.clear();
    if (learner_experts_) {
      const int64_t chunks = std::ssize(MicroBatch(groups, plan, limits).chunks);
      plan.least_chunks = learner_experts_->ranks().all_reduce_max(chunks);
    }
    own.push_back(std::move(plan));
    all = all.subspan(round);
  }
  return own;
}

Runtime LearnerWorker::runtime(StageWeights& weights, const WorkLimits& limits,
                               const StopFlag* stop) {
  if (learner_experts_) learner_experts_->set_limits(limits);
  return {context_.device(),
          context_.model(),
          weights.snapshot(),
          limits,
          stop,
          learner_experts_ ? &*learner_experts_ : nullptr,
          std::bind_front(&StageWeights::enter, &weights),
          &preemption_};
}

LearnerOutput LearnerWorker::handle(const rpc::Score& message) {
  // Learners must cut their work alike, so among ranks every call keeps the run's limits.
  const auto admission =
      message.outside && context_.alone()
          ? context_.admit(Task::kScore, *message.outside, scoring_workload(message.groups))
          : context_.admit(context_.plan.activations);
  const WorkLimits limits = own_limits(admission.limits);
  StageWeights weights(context_, weight_transport_,
                       message.under_reference ? &reference_.value() : nullptr);
  // Among ranks, scoring by packs gathers the weights once for each. The plan covers only the packs
  // of a step, and a call from outside the run may bring more groups than that.
  const int64_t pack_tokens =
      context_.alone() || message.outside ? 1 : context_.options.pack_tokens.value_or(1);
  const auto share =
      own_share(plan_scoring(message.groups, limits, pack_tokens), message.groups, limits);
  return score(runtime(weights, limits, message.outside ? nullptr : context_.stop_flag()),
               message.filter, message.groups, share);
}

rpc::Learn::Reply LearnerWorker::handle(const rpc::Learn& message) {
  const auto admission = context_.admit(context_.plan.activations);
  const WorkLimits limits = own_limits(admission.limits);
  const ModelSpec& spec = context_.model().spec();
  const std::vector<TrajectoryGroup>& groups = message.batch.groups;
  const auto loss = make_loss(context_.options, spec, message.batch);
  if (!std::exchange(gradients_clear_, false)) gradients_->clear();
  StageWeights weights(context_, weight_transport_, nullptr);
  const auto share =
      own_share(plan_update(groups, *loss, spec, limits, context_.options.pack_tokens.value_or(1)),
                groups, limits);
  return {weights.snapshot().version,
          forward_backward(runtime(weights, limits, context_.stop_flag()), *loss, groups, share,
                           *gradients_)};
}

std::vector<double> LearnerWorker::handle(const rpc::MeasureGradient& /*message*/) {
  return optimizer_.value().gradient_squares(*gradients_);
}

std::vector<double> LearnerWorker::handle(const rpc::TryUpdate& message) {
  AdamW::Trial trial = context_.policy.with_master([&](const MasterWeights& master) {
    return optimizer_.value().try_step(master, *gradients_, message.gradient_norm,
                                       message.learning_rate, message.step);
  });
  pending_ = {trial.update.changed, [this, step = trial.update.commit](MasterWeights& master) {
                step(master);
                gradients_clear_ = true;
              }};
  return std::move(trial.change_squares);
}

std::vector<NamedTensor> LearnerWorker::saved_state() const {
  std::vector<NamedTensor> state = optimizer_.value().state();
  if (reference_) std::ranges::move(reference_->state(), std::back_inserter(state));
  return state;
}

WrittenFiles LearnerWorker::handle(const rpc::WriteMoments& message) {
  const std::optional<int> rank = context_.alone() ? std::nullopt : std::optional(context_.rank());
  return with_digests(message.folder, write_optimizer_files(context_.device(), message.folder, rank,
                                                            saved_state()));
}

rpc::Done LearnerWorker::handle(const rpc::ReadMoments& message) {
  read_optimizer_files(context_.device(), message.folder,
                       message.with_reference ? saved_state() : optimizer_.value().state());
  if (reference_) reference_->refresh();
  return {};
}

void LearnerWorker::count_traffic(rpc::CountTraffic::Reply& sent) {
  sent.weights += weight_transport_.take_bytes_sent();
  sent.gradients += gradient_transport_.take_bytes_sent();
  if (learner_experts_) sent.tokens += learner_experts_->take_bytes_sent();
}

}  // namespace zerodrift
