#include "base/thread_pool.h"

#include <chrono>
#include <utility>

#include "base/float_mode.h"

namespace zerodrift {
namespace {

// Jobs follow each other within microseconds, sooner than a sleeping thread wakes, so poll for a
// while first. Yielding between polls keeps an oversubscribed machine moving.
void await_change(const std::atomic<int32_t>& value, int32_t old) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::microseconds(500);
  do {
    for (int poll = 0; poll < 2048; ++poll) {
      if (value.load(std::memory_order_acquire) != old) return;
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  closing_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Job& job) {
  const std::lock_guard turn(turn_);
  if (job.tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < job.tasks; ++task) job.call(job.body, task, 0);
    return;
  }
  job_ = job;
  unfinished_ = static_cast<int32_t>(job.tasks);
  for (int share = 0; share < threads(); ++share) {
    shares_[share].unclaimed = share_end(share) - share_end(share - 1);
  }
  ++epoch_;
  epoch_.notify_all();
  take_tasks(0);
  for (int32_t left = unfinished_; left != 0; left = unfinished_) await_change(unfinished_, left);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::take_tasks(int thread) {
  for (int i = 0; i < threads(); ++i) {
    const int share = (thread + i) % threads();
    std::atomic<int64_t>& unclaimed = shares_[share].unclaimed;
    for (int64_t left = unclaimed; left > 0; left = unclaimed) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        job_.call(job_.body, share_end(share) - left, thread);
      } catch (...) {
        const std::lock_guard lock(error_mutex_);
        error_ = std::current_exception();
      }
      if (--unfinished_ == 0) unfinished_.notify_all();
    }
  }
}

void ThreadPool::work(int thread) {
  const StandardFloatMode mode;
  while (true) {
    const int32_t seen = epoch_;
    if (closing_) return;
    take_tasks(thread);
    await_change(epoch_, seen);
  }
}

}  // namespace zerodrift
