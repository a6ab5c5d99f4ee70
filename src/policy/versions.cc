#include "policy/versions.h"

#include "policy/weight_format.h"

namespace zerodrift {

std::shared_ptr<const Snapshot> Versions::snapshot() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !closed_; });
  return hold_live(std::move(lock));
}

std::shared_ptr<const Snapshot> Versions::try_snapshot() const {
  std::unique_lock lock(mutex_);
  return closed_ ? nullptr : hold_live(std::move(lock));
}

std::shared_ptr<const Snapshot> Versions::hold_live(std::unique_lock<std::mutex> lock) const {
  if (torn_) fail<RunError>("the weights were only partly written; resume from a checkpoint");
  const std::shared_ptr<Slot> slot = live_;
  ++slot->holders;
  lock.unlock();
  return {&slot->snapshot, [this, slot](const Snapshot*) {
            const std::lock_guard releasing(mutex_);
            if (--slot->holders > 0) return;
            if (slot != live_) {
              slot->snapshot.weights.clear();
              slot->lease = nullptr;
              old_version_held_ = false;
            }
            changed_.notify_all();
          }};
}

int64_t Versions::version() const {
  return with_version([](int64_t version) { return version; });
}

Digest Versions::digest() const {
  const std::lock_guard lock(mutex_);
  return live_->snapshot.digest;
}

Publication::Publication(Versions& versions, MemoryBudget& budget, Device& device,
                         const Parameters& parameters, std::span<const ParameterId> changed,
                         bool may_overwrite)
    : versions_(versions), budget_(budget), device_(device), parameters_(parameters) {
  std::vector<ParameterId> fresh;
  {
    const std::lock_guard lock(versions.mutex_);
    const Snapshot& live = versions.live_->snapshot;
    for (const ParameterId id : changed) {
      // The KL reference or an older version may share the buffer, and a frozen one may be
      // narrower.
      const auto& [matrix, vector] = live.weights[id];
      const bool reusable =
          vector ? !vector.shared()
                 : matrix.buffer.use_count() == 1 && !matrix.coding &&
                       matrix.format == weight_format(parameters[id], live.precision);
      (may_overwrite && reusable ? in_place_ : fresh).push_back(id);
    }
    next_ = live;
  }
  if (fresh.empty()) return;
  const MemoryBudget::Lease lease = budget.acquire(bytes_of(fresh), bytes_of(fresh));
  allocate(fresh);
}

Publication::~Publication() {
  const std::lock_guard lock(versions_.mutex_);
  versions_.torn_ = versions_.torn_ || overwriting_;
  versions_.closed_ = false;
  versions_.changed_.notify_all();
}

int64_t Publication::bytes_of(std::span<const ParameterId> ids) const {
  int64_t bytes = 0;
  for (const ParameterId id : ids) {
    bytes += weight_bytes(device_, parameters_[id], next_.precision);
  }
  return bytes;
}

// All or none.
void Publication::allocate(std::span<const ParameterId> ids) {
  Weights made;
  for (const ParameterId id : ids) {
    made.push_back(empty_weight(device_, parameters_[id], next_.precision));
  }
  for (size_t i = 0; i < ids.size(); ++i) next_.weights[ids[i]] = std::move(made[i]);
}

bool Publication::try_second_copy() {
  if (in_place_.empty()) return true;
  MemoryBudget::Lease lease = budget_.try_acquire(bytes_of(in_place_));
  if (!lease) return false;
  try {
    allocate(in_place_);
  } catch (const RunError&) {
    return false;  // the master weights have changed by now, so waiting is the only way on
  }
  second_copy_ = std::move(lease);
  return true;
}

const Weights& Publication::open() {
  std::unique_lock lock(versions_.mutex_);
  for (; versions_.live_->holders > 0; versions_.changed_.wait(lock)) {
    if (versions_.old_version_held_) continue;
    if (try_second_copy()) {
      versions_.closed_ = false;
      versions_.changed_.notify_all();
      return next_.weights;
    }
    versions_.closed_ = true;  // or a stream of new readers could hold the live version for ever
  }
  versions_.closed_ = true;
  overwriting_ = !in_place_.empty();
  return next_.weights;
}

void Publication::go_live(int64_t version, Digest digest) {
  const std::lock_guard lock(versions_.mutex_);
  next_.version = version;
  next_.digest = digest;
  const auto old = std::exchange(
      versions_.live_, std::make_shared<Versions::Slot>(Versions::Slot{std::move(next_)}));
  if (old->holders > 0) {
    versions_.old_version_held_ = true;
    old->lease = std::move(second_copy_);
  } else {
    old->snapshot.weights.clear();
  }
  overwriting_ = versions_.closed_ = versions_.torn_ = false;
  versions_.changed_.notify_all();
}

}  // namespace zerodrift
