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

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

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

  void run(const Job& job);
  void take_tasks(int thread);
  void work(int thread);

  std::mutex turn_;
  Job job_;  // stable while any task is unfinished, so a thread reads it only after a claim
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  alignas(64) std::atomic<int32_t> epoch_ = 0;  // rises with each job; idle workers wait on it
  std::atomic<bool> closing_ = false;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

}  // namespace zerodrift
