#include "executor/stage_weights.h"

#include <algorithm>
#include <utility>

#include "comm/in_background.h"
#include "executor/weight_broadcast.h"
#include "policy/weight_format.h"

namespace zerodrift {

StageWeights::StageWeights(const WorkerContext& context, TensorTransport& transport,
                           const KlReference* reference)
    : context_(context),
      transport_(transport),
      reference_(reference),
      live_(reference != nullptr ? nullptr : context.policy.snapshot()),
      resident_(reference != nullptr ? reference->resident() : *live_) {
  if (!context.alone()) working_ = resident_;
}

StageWeights::Gathered StageWeights::gather(std::span<const ParameterId> ids,
                                            std::span<const Tensor> sources) const {
  Device& device = context_.device();
  Gathered gathered{{}, Weights(sources.size())};
  const WeightBroadcast broadcast{
      .wants =
          [&](int rank, ParameterId id) {
            return context_.layout.gathers(rank, id, reference_ != nullptr);
          },
      .source = [&](ParameterId id) { return sources[id]; },
      .install =
          [&](auto arrived, auto values) {
            for (const ParameterId id : arrived) {
              gathered.ids.push_back(id);
              gathered.weights[id] =
                  empty_weight(device, context_.model().parameters()[id], resident_.precision);
            }
            pack_weights(device, arrived, values, gathered.weights);
          }};
  broadcast.run(ids, context_, transport_);
  return gathered;
}

std::future<StageWeights::Gathered> StageWeights::start_gathering(int64_t stage) const {
  const RankLayout& layout = context_.layout;
  std::vector<ParameterId> ids = context_.model().parameters_of(stage);
  std::erase_if(ids, [&](ParameterId id) {
    for (int64_t rank = 0; rank < layout.learners().end; ++rank) {
      if (layout.gathers(rank, id, reference_ != nullptr)) return false;
    }
    return true;
  });
  if (ids.empty()) return {};
  // The gathering thread must not ask for the policy's lock, which on rank 0 this one holds.
  std::vector<Tensor> sources(resident_.weights.size());
  context_.policy.with_master([&](const MasterWeights& master) {
    for (const ParameterId id : ids) {
      sources[id] = reference_ != nullptr ? reference_->to_send(id) : master.held(id);
    }
  });
  return in_background(
      context_.communicator,
      [this, ids = std::move(ids), sources = std::move(sources)] { return gather(ids, sources); });
}

void StageWeights::enter(int64_t stage, std::optional<int64_t> next) {
  if (!working_) return;
  if (std::exchange(stage_, stage) != stage) {
    for (const ParameterId id : std::exchange(gathered_, {})) {
      working_->weights[id] = resident_.weights[id];
    }
    ZD_CHECK(next_stage_.value_or(stage) == stage);
    if (!std::exchange(next_stage_, std::nullopt)) next_ = start_gathering(stage);
    if (next_.valid()) {
      Gathered arrived = next_.get();
      gathered_ = std::move(arrived.ids);
      for (const ParameterId id : gathered_) working_->weights[id] = std::move(arrived.weights[id]);
    }
  }
  if (!next || next_stage_) return;
  next_stage_ = next;
  next_ = start_gathering(*next);
}

}  // namespace zerodrift
