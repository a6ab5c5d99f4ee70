#pragma once

#include <atomic>
#include <functional>
#include <future>

namespace zerodrift::test {

// Work on a thread of its own.
class Background {
 public:
  explicit Background(std::function<void()> work);

  // Waits until the work has either ended or gone to sleep on a lock, and says which. So a test
  // can show that a call blocks without guessing how long it would have taken.
  bool blocks() const;
  // Rethrows what the work threw.
  void join() { result_.get(); }

 private:
  std::atomic<int> thread_id_ = 0;
  std::atomic<bool> ended_ = false;
  std::future<void> result_;  // last, since its destructor waits for the work
};

}  // namespace zerodrift::test
