#include "base/thread_pool.h"

#include <algorithm>
#include <cfenv>
#include <latch>

#include "base/float_mode.h"
#include "support/background.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// Jobs of every size, back to back, so that late workers meet the next job.
void expect_every_task_once(ThreadPool& pool) {
  for (int64_t job = 0; job < 500; ++job) {
    std::vector<int> runs(job % 23);
    pool.run(std::ssize(runs), [&](int64_t task, int) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector(runs.size(), 1));
  }
}

TEST(ConcurrencyOfThreadPool, RunsEveryTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    expect_every_task_once(pool);
  }
}

TEST(ConcurrencyOfThreadPool, LetsCallersTakeTurns) {
  ThreadPool pool(3);
  Background other([&] { expect_every_task_once(pool); });
  expect_every_task_once(pool);
  other.join();
}

TEST(ConcurrencyOfThreadPool, UsesAllItsThreadsEachInTheStandardFloatMode) {
  std::optional<ThreadPool> pool;
  {
    const StandardFloatMode restored_afterwards;
    std::fesetround(FE_UPWARD);  // new threads inherit it
    pool.emplace(4);
  }
  std::latch together(4);
  std::vector<int> modes(4, -1);
  pool->run(4, [&](int64_t, int thread) {
    together.arrive_and_wait();
    modes[thread] = std::fegetround();
  });
  EXPECT_EQ(modes, std::vector(4, FE_TONEAREST));
}

TEST(ConcurrencyOfThreadPool, PassesOnAWorkersExceptionAndStaysUsable) {
  ThreadPool pool(3);
  std::latch together(3);
  const auto body = [&](int64_t, int thread) {
    together.arrive_and_wait();
    if (thread == 2) throw RunError("from a worker");
  };
  expect_error<RunError>([&] { pool.run(3, body); }, {"from a worker"});
  expect_every_task_once(pool);
}

}  // namespace
}  // namespace zerodrift::test
