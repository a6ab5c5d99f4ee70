#include "executor/kl_reference.h"

#include "policy/weight_format.h"

namespace zerodrift {

KlReference::KlReference(const WorkerContext& context)
    : context_(context), resident_(*context.policy.snapshot()), to_send_(resident_.weights.size()) {
  const RankLayout& layout = context.layout;
  const bool moves = context.options.sync_ref_model;
  Device& device = context.device();
  context.policy.with_master([&](const MasterWeights& master) {
    for (const ParameterId id : trained_in_name_order(context.model().parameters())) {
      const Parameter& parameter = context.model().parameters()[id];
      const bool owned = layout.owner(id) == context.rank();
      const bool packed = owned && layout.has_one_learner(id);
      if (packed && layout.keeps(context.rank(), id) && !moves) continue;
      resident_.weights[id] =
          packed ? empty_weight(device, parameter, resident_.precision) : absent_weight(parameter);
      if (!owned) continue;
      if (!packed) {
        to_send_[id] = device.empty(parameter.rows, parameter.cols,
                                    transfer_dtype(parameter, resident_.precision));
      }
      set(id, master.held(id));
      if (!moves) continue;
      moving_.push_back(id);
      device.copy(master.held(id), exact_.emplace_back(device.empty_like(master.held(id))));
    }
  });
}

void KlReference::set(ParameterId id, const Tensor& value) {
  Device& device = context_.device();
  if (!to_send_[id]) {
    pack_weights(device, {&id, 1}, {&value, 1}, resident_.weights);
  } else if (to_send_[id].dtype() == DType::kFloat32) {
    device.copy(value, to_send_[id]);
  } else {
    device.convert(value, to_send_[id]);
  }
}

void KlReference::sync() {
  Device& device = context_.device();
  const double alpha = context_.options.ref_model_mixup_alpha;
  context_.policy.with_master([&](const MasterWeights& master) {
    for (size_t i = 0; i < moving_.size(); ++i) {
      const Tensor& own = exact_[i];
      device.add({}, static_cast<float>(1 - alpha), own, own, Precision::kFloat32);
      device.add(own, static_cast<float>(alpha), master.held(moving_[i]), own, Precision::kFloat32);
    }
  });
  refresh();
}

std::vector<NamedTensor> KlReference::state() const {
  std::vector<NamedTensor> state;
  for (size_t i = 0; i < moving_.size(); ++i) {
    state.push_back({context_.model().parameters()[moving_[i]].name + ".reference", exact_[i]});
  }
  return state;
}

void KlReference::refresh() {
  for (size_t i = 0; i < moving_.size(); ++i) set(moving_[i], exact_[i]);
}

}  // namespace zerodrift
