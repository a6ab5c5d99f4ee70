#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace zerodrift {

// Runs independent tasks on a fixed set of threads, the caller's among them. Which thread takes a
// task depends on timing, so tasks must write disjoint outputs.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks), and rethrows an exception from any of
  // them. Calls from different threads take turns.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    run(Job{tasks, &body, [](const void* erased, int64_t task, int thread) {
              (*static_cast<const Body*>(erased))(task, thread);
            }});
  }

 private:
  struct Job {
    int64_t tasks = 0;
    const void* body = nullptr;
    void (*call)(const void*, int64_t, int) = nullptr;
  };

  // A thread begins with its own stretch of the tasks, whose data its cache is likely to hold from
  // the last job, and then helps the others.
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed = 0;
  };

  int64_t share_end(int share) const {
    return (job_.tasks * (share + 1) + threads() - 1) / threads();
  }
  void run(const Job& job);
  void take_tasks(int thread);
  void work(int thread);

  std::mutex turn_;
  Job job_;  // stable while any task is unfinished, so a thread reads it only after a claim
  std::vector<Share> shares_;  // by thread
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  alignas(64) std::atomic<int32_t> epoch_ = 0;  // rises with each job; idle workers wait on it
  std::atomic<bool> closing_ = false;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

}  // namespace zerodrift
