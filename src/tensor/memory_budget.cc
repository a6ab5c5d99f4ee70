#include "tensor/memory_budget.h"

namespace zerodrift {

void MemoryBudget::set_capacity(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  capacity_ = bytes;
}

// While leases are out, the device's count includes their work, so the last figure stands.
int64_t MemoryBudget::measure_resident() {
  if (leases_ == 0 && !reserve_in_use_) resident_ = allocated_() + reserve_;
  return resident_;
}

int64_t MemoryBudget::resident() {
  const std::lock_guard lock(mutex_);
  return measure_resident();
}

MemoryBudget::Lease MemoryBudget::grant(int64_t bytes, int64_t staying) {
  ++leases_;
  leased_ += bytes;
  return {this, [this, bytes, staying](const void*) {
            const std::lock_guard lock(mutex_);
            --leases_;
            leased_ -= bytes;
            resident_ += staying;
            changed_.notify_all();
          }};
}

MemoryBudget::Lease MemoryBudget::acquire(int64_t bytes, int64_t staying) {
  std::unique_lock lock(mutex_);
  const int64_t ticket = next_ticket_++;
  changed_.wait(lock, [&] { return served_ == ticket && (fits(bytes) || leases_ == 0); });
  ++served_;
  changed_.notify_all();
  return grant(bytes, staying);
}

MemoryBudget::Lease MemoryBudget::try_acquire(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  return fits(bytes) ? grant(bytes, 0) : nullptr;
}

MemoryBudget::Lease MemoryBudget::freeing(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  measure_resident();
  return grant(0, -bytes);
}

void MemoryBudget::reserve(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  reserve_ = bytes;
}

MemoryBudget::Lease MemoryBudget::use_reserve() {
  const std::lock_guard lock(mutex_);
  measure_resident();
  reserve_in_use_ = true;
  return {this, [this](const void*) {
            const std::lock_guard returning(mutex_);
            reserve_in_use_ = false;
          }};
}

MemoryBudget::Lease MemoryBudget::pin(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  return {this, [this, entry = pins_.emplace(std::this_thread::get_id(), bytes)](const void*) {
            const std::lock_guard unpinning(mutex_);
            pins_.erase(entry);
          }};
}

MemoryBudget::Pinned MemoryBudget::pinned() {
  const std::lock_guard lock(mutex_);
  Pinned all{.by_this_thread = pins_.contains(std::this_thread::get_id())};
  for (const auto& [thread, bytes] : pins_) all.bytes += bytes;
  return all;
}

int64_t MemoryBudget::settled_resident() {
  constexpr int64_t kMoreThanAnyDevice = std::numeric_limits<int64_t>::max() / 2;
  const Lease everything = acquire(kMoreThanAnyDevice);
  return resident();
}

}  // namespace zerodrift
