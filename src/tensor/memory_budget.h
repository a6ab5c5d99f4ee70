#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace zerodrift {

// Shares a device's memory among pieces of work that run at once, such as a training step and
// another thread's generation. Each takes a lease on its planned peak before it allocates, so work
// that does not fit together takes turns instead of failing. Thread-safe.
class MemoryBudget {
 public:
  // Returns its bytes when the last copy is destroyed.
  using Lease = std::shared_ptr<const void>;

  // `allocated` gives the bytes that are in use on the device.
  explicit MemoryBudget(std::function<int64_t()> allocated) : allocated_(std::move(allocated)) {}

  void set_capacity(int64_t bytes);
  // The bytes that stay allocated between pieces of work: weights, gradients and moments. While
  // leases are out it is an upper bound.
  int64_t resident();
  // The exact figure, for which it waits until no lease is left.
  int64_t settled_resident();

  // Waits, first come first served, until the bytes fit or no other lease is left. The calling
  // thread must hold no lease and no version, since others may be waiting for those. `staying` of
  // the bytes remain allocated after the lease has ended.
  Lease acquire(int64_t bytes, int64_t staying = 0);
  // Null if the bytes do not fit now.
  Lease try_acquire(int64_t bytes);
  // To be held while that many resident bytes are freed.
  Lease freeing(int64_t bytes);

  // Counts bytes as resident for good, for work that must never wait. It holds use_reserve() while
  // it has them allocated.
  void reserve(int64_t bytes);
  Lease use_reserve();

  // Marks bytes of the calling thread's lease as held by work that waits for the user's code. That
  // code may itself ask for memory, so it cannot count on these being returned.
  Lease pin(int64_t bytes);
  struct Pinned {
    int64_t bytes = 0;
    bool by_this_thread = false;  // some of them
  };
  Pinned pinned();

 private:
  Lease grant(int64_t bytes, int64_t staying);
  int64_t measure_resident();
  bool fits(int64_t bytes) { return bytes <= capacity_ - measure_resident() - leased_; }

  std::function<int64_t()> allocated_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t capacity_ = std::numeric_limits<int64_t>::max();
  int64_t resident_ = 0;
  int64_t reserve_ = 0;
  bool reserve_in_use_ = false;
  int64_t leased_ = 0;
  int64_t leases_ = 0;
  int64_t next_ticket_ = 0;
  int64_t served_ = 0;
  std::multimap<std::thread::id, int64_t> pins_;
};

}  // namespace zerodrift
