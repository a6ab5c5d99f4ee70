#include "executor/sampler_worker.h"

namespace zerodrift {
namespace {

// A team is in the last of these that any of its samplers is in.
enum class Phase : uint8_t { kDone, kWaiting, kWorking, kCancelled };

}  // namespace

SamplerWorker::SamplerWorker(const WorkerContext& context, Preemption& preemption)
    : context_(context), preemption_(preemption) {
  const RankLayout& layout = context.layout;
  if (layout.samples(context.rank()) && layout.sampler_parallel() > 1) {
    sampler_experts_.emplace(context, layout.sampler_team(context.rank()));
  }
}

// Takes part in one pass's all-to-alls with no rows of its own.
void SamplerWorker::serve_experts(const Snapshot& snapshot) {
  const Model& model = context_.model();
  const Pass pass = Runtime{context_.device(), model, snapshot}.pass(0);
  const Var nothing = pass.track(context_.device().empty(0, model.spec().hidden));
  for (int64_t l = 0; l < model.layers(); ++l) {
    model.block(l).feed_forward->forward(pass, nothing, {&*sampler_experts_});
  }
}

// Ranks that share the experts run their passes in step, until the last of them has finished.
void SamplerWorker::run(GroupSampler& sampler, const Snapshot& snapshot, TurnLine* line,
                        Preemption& preemption) {
  const std::shared_ptr<void> afterwards(nullptr, [&](void*) { preemption.set_active(false); });
  for (Phase phase = Phase::kWorking; phase == Phase::kWorking || phase == Phase::kWaiting;) {
    TurnAnswer answer;
    if (line != nullptr) {
      std::vector<Turn> turns = sampler.take_turns();
      // The environment's step() may be slow, or may wait for the learner's side of this worker.
      if (!turns.empty()) preemption.set_active(false);
      answer = line->exchange({std::move(turns), phase == Phase::kWaiting});
    }
    for (Feedback& feedback : answer.feedback) sampler.feed(std::move(feedback));
    phase = answer.cancelled            ? Phase::kCancelled
            : sampler.has_work()        ? Phase::kWorking
            : sampler.awaits_feedback() ? Phase::kWaiting
                                        : Phase::kDone;
    if (sampler_experts_) {
      phase =
          static_cast<Phase>(sampler_experts_->ranks().all_reduce_max(static_cast<int64_t>(phase)));
    }
    preemption.set_active(phase == Phase::kWorking);
    if (phase == Phase::kWorking && !sampler.step() && sampler_experts_) serve_experts(snapshot);
  }
}

SampledGroups SamplerWorker::handle(const rpc::Sample& message) {
  std::optional<TurnLine> line;
  if (message.sampling.options.park_at_stop) line.emplace(context_.communicator, message.broker);
  Workload work = sampling_workload(message.prompts, message.sampling.generations,
                                    message.sampling.options.max_tokens);
  work.episodes = line.has_value();
  work.sampler_team = context_.layout.sampler_parallel();
  const auto [limits, lease, bytes] = message.outside
                                          ? context_.admit(Task::kGenerate, *message.outside, work)
                                          : context_.admit(context_.plan.sampling);
  const MemoryBudget::Lease pin = line ? context_.policy.budget().pin(bytes) : nullptr;
  if (sampler_experts_) sampler_experts_->set_limits(limits);
  const auto snapshot = context_.policy.snapshot();
  Generator generator(context_.device(), context_.model(), snapshot->precision,
                      generator_limits(work, limits),
                      message.outside ? nullptr : context_.stop_flag(),
                      sampler_experts_ ? &*sampler_experts_ : nullptr);
  GroupSampler sampler(generator, snapshot, message.sampling, message.prompts);
  Preemption unheeded;
  run(sampler, *snapshot, line ? &*line : nullptr,
      line && !message.outside ? preemption_ : unheeded);
  return sampler.take();
}

void SamplerWorker::count_traffic(rpc::CountTraffic::Reply& sent) {
  if (sampler_experts_) sent.tokens += sampler_experts_->take_bytes_sent();
}

}  // namespace zerodrift
