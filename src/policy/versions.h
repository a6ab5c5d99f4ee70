#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "policy/runtime.h"
#include "tensor/memory_budget.h"

namespace zerodrift {

// The live version of the policy, and at most one older one that is still in use. Thread-safe.
class Versions {
 public:
  // Sets the first version, before anyone else has this object.
  void start(Snapshot first) { live_->snapshot = std::move(first); }

  // The live version, whole for as long as it is held. This must outlive it. Waits while the next
  // version is written over the live one, which happens only once nobody holds that. If there is no
  // room for a second version, that includes the wait for its holders. So a thread must not call
  // this while a version can be let go only by that same thread.
  std::shared_ptr<const Snapshot> snapshot() const;
  // The same, but null where that would wait.
  std::shared_ptr<const Snapshot> try_snapshot() const;
  int64_t version() const;
  Digest digest() const;

  // Runs body(live version); no version goes live meanwhile.
  template <class Body>
  auto with_version(const Body& body) const {
    const std::lock_guard lock(mutex_);
    return body(live_->snapshot.version);
  }

 private:
  friend class Publication;

  struct Slot {
    Snapshot snapshot;
    int64_t holders = 0;
    MemoryBudget::Lease lease;  // for its weights, once a newer version has others
  };

  std::shared_ptr<const Snapshot> hold_live(std::unique_lock<std::mutex> lock) const;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::shared_ptr<Slot> live_ = std::make_shared<Slot>();
  mutable bool old_version_held_ = false;
  bool closed_ = false;  // a publication wants the live weights, so snapshot() waits
  bool torn_ = false;    // one failed while it was writing over them
};

// The next version, from the allocation of its weights until it goes live. Unchanged weights are
// shared with the live version. One publication exists at a time.
class Publication {
 public:
  // Does all that can fail for lack of memory. With `may_overwrite`, changed weights are written
  // over the live ones if nobody holds those by the time of open().
  Publication(Versions& versions, MemoryBudget& budget, Device& device,
              const Parameters& parameters, std::span<const ParameterId> changed,
              bool may_overwrite);
  ~Publication();
  Publication(const Publication&) = delete;
  Publication& operator=(const Publication&) = delete;

  // The weights to write the changed parameters to. Readers of the live version are never
  // disturbed: this waits for them if a second version does not fit, and for those of an older one.
  const Weights& open();
  void go_live(int64_t version, Digest digest);

 private:
  int64_t bytes_of(std::span<const ParameterId> ids) const;
  void allocate(std::span<const ParameterId> ids);
  bool try_second_copy();

  Versions& versions_;
  MemoryBudget& budget_;
  Device& device_;
  const Parameters& parameters_;
  Snapshot next_;
  std::vector<ParameterId> in_place_;  // changed, and still in the live version's buffers
  MemoryBudget::Lease second_copy_;
  bool overwriting_ = false;
};

}  // namespace zerodrift
