#include "executor/stage_weights.h"

#include <utility>

#include "executor/weight_broadcast.h"
#include "policy/weight_format.h"

namespace zerodrift {
namespace {

// Gives these entries of the snapshot new memory with these values.
void pack_anew(const WorkerContext& context, std::span<const ParameterId> ids,
               std::span<const Tensor> values, Snapshot& snapshot) {
  for (const ParameterId id : ids) {
    const Parameter& parameter = context.model().parameters()[id];
    snapshot.weights[id] = empty_weight(context.device(), parameter, snapshot.precision);
  }
  pack_weights(context.device(), ids, values, snapshot.weights);
}

}  // namespace

StageWeights::StageWeights(const WorkerContext& context, TensorTransport& transport,
                           const KlReference* reference)
    : context_(context),
      transport_(transport),
      reference_(reference),
      live_(reference != nullptr ? nullptr : context.policy.snapshot()),
      resident_(reference != nullptr ? reference->resident() : *live_) {
  if (!context.alone()) working_ = resident_;
}

void StageWeights::gather(int64_t stage) {
  if (!working_ || std::exchange(stage_, stage) == stage) return;
  for (const ParameterId id : gathered_) working_->weights[id] = resident_.weights[id];
  gathered_ = context_.model().parameters_of(stage);
  const RankLayout& layout = context_.layout;
  context_.policy.with_master([&](const MasterWeights& master) {
    const WeightBroadcast broadcast{
        .wants =
            [&](int rank, ParameterId id) {
              const bool resident =
                  reference_ != nullptr ? layout.has_one_learner(id) : layout.keeps(rank, id);
              return context_.model().parameters()[id].trained && layout.learns_with(rank, id) &&
                     !resident;
            },
        .source =
            [&](ParameterId id) {
              return reference_ != nullptr ? reference_->to_send(id) : master.held(id);
            },
        .install = [&](auto ids, auto values) { pack_anew(context_, ids, values, *working_); }};
    broadcast.run(gathered_, context_, transport_);
  });
}

}  // namespace zerodrift
