#pragma once

#include <atomic>

namespace zerodrift {

// Lets urgent work have all the threads, while long work on another thread pauses at its safe
// points. Without it the two would alternate kernel by kernel, and the one whose kernels are small
// would hardly advance.
class Preemption {
 public:
  // For the urgent work, which must set it back before it waits for anything.
  void set_active(bool active) {
    if (active_.exchange(active) && !active) active_.notify_all();
  }
  void wait_while_active() const { active_.wait(true); }

 private:
  std::atomic<bool> active_ = false;
};

}  // namespace zerodrift
