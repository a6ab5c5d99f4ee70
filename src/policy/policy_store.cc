#include "policy/policy_store.h"

#include <utility>

#include "policy/weight_format.h"

namespace zerodrift {

PolicyStore::PolicyStore(std::shared_ptr<Device> device, const Model& model, const Path& folder,
                         Precision precision, bool training, int threads,
                         const Placement& placement)
    : device_(std::move(device)),
      model_(model),
      precision_(precision),
      companions_(folder),
      budget_([this] { return device_->memory_use().live; }),
      master_(*device_, model_, folder) {
  const Parameters& parameters = model_.parameters();
  Snapshot first{.precision = precision};
  std::vector<LoadTarget> targets;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Parameter& parameter = parameters[id];
    const bool owned = placement.owns(id);
    if (training && parameter.trained && owned && !parameter.adapter) {
      master_.hold(id, device_->empty(parameter.rows, parameter.cols));
    }
    const StoredForm form = training && parameter.trained ? StoredForm() : master_.form(id);
    first.weights.push_back(placement.keeps(id) ? empty_weight(*device_, parameter, precision, form)
                                                : absent_weight(parameter));
    if (!owned && !placement.keeps(id)) {
      master_.hold(id, {});
    } else if (!parameter.adapter) {
      targets.push_back({id, master_.held(id), first.weights.back()});
    } else {
      const Tensor value = master_.held(id);
      if (placement.keeps(id)) pack_weights(*device_, {&id, 1}, {&value, 1}, first.weights);
      master_.rehash({&id, 1}, {&value, 1});
      if (!owned) master_.hold(id, {});
    }
  }
  master_.load(targets, threads);
  first.digest = master_.digest();
  versions_.start(std::move(first));
  if (const Path& adapter = model_.adapters().spec().folder; !adapter.empty()) {
    companions_.prefer_adapter(adapter);
  }
}

void PolicyStore::as_update(int64_t version, const std::function<void()>& update) {
  const auto held = lock();
  if (updating_) fail("apply_weight_update was called from inside an update");
  if (const int64_t live = this->version(); version <= live) {
    throw VersionTaken(fmt::format("version {} is not above the live version {}", version, live));
  }
  check_published();
  updating_ = true;
  const std::shared_ptr<void> done(nullptr, [this](void*) { updating_ = false; });
  update();
}

void PolicyStore::set_unpublished(const char* why) {
  const auto held = lock();
  unpublished_ = why;
}

void PolicyStore::check_published() const {
  const auto held = lock();
  if (unpublished_ != nullptr) throw RunError(unpublished_);
}

}  // namespace zerodrift
