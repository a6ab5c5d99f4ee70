// What only the executor can check.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "api/inspect.h"
#include "cuda/executor.h"
#include "cuda/gpu_cases.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

using executor::Order;
using executor::settings;
using executor::Site;

class Executor : public testing::Test {
 protected:
  ~Executor() override { settings = {}; }
};

int64_t barriers_in_the_source() {
  int64_t count = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(Path(ZERODRIFT_SOURCE_DIR) / "src/kernels/cuda")) {
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) {
      count += line.find("__syncthreads()") != std::string::npos ? 1 : 0;
    }
  }
  return count;
}

// A kernel that lacks a barrier may also crash, so this runs in a process of its own.
void abort_on_a_difference(const Site& removed, const std::vector<const OpCase*>& cases) {
  settings.removed = removed;
  for (const OpCase* op : cases) {
    for (const Order order : {Order::kAscending, Order::kDescending}) {
      settings.order = order;
      if (!difference_on_cuda(*op, Arithmetic::kPortable).empty()) std::abort();
    }
  }
}

TEST_F(Executor, TheTablePassesInBothOrdersAndFailsWithoutAnyOneBarrier) {
  std::map<Site, std::vector<const OpCase*>> reached_by;
  for (const OpCase& op : gpu_cases()) {
    executor::barriers_reached.clear();
    for (const Order order : {Order::kAscending, Order::kDescending}) {
      settings.order = order;
      ASSERT_EQ(difference_on_cuda(op, Arithmetic::kPortable), "");
    }
    for (const Site& site : executor::barriers_reached) reached_by[site].push_back(&op);
  }
  EXPECT_EQ(std::ssize(reached_by), barriers_in_the_source());
  for (const auto& [site, cases] : reached_by) {
    EXPECT_DEATH(abort_on_a_difference(site, cases), "") << site.file << ":" << site.line;
  }
}

TEST_F(Executor, StopsThreadsThatCannotGoOn) {
  const auto first = [] { return executor::running.thread.x == 0; };
  const auto run = [](const std::function<void()>& kernel) { executor::run({1, 64}, kernel); };
  EXPECT_DEATH(run([&] { executor::barrier({"", first() ? 1 : 2}); }), "one barrier");
  EXPECT_DEATH(run([&] { first() ? 0 : executor::exchange(~0U, 0, 1); }), "never comes");
}

TEST_F(Executor, ThePlanIsOfTheGpusMemory) {
  Options options = tiny_options();
  options.device = "cuda";
  const auto plan = [&] { return describe_plan(tiny_model("grug_moe"), options, 70); };
  const Json roomy = plan();
  EXPECT_TRUE(roomy["fits"]);
  EXPECT_LE(roomy["limit_bytes"], settings.memory_bytes);

  // With less, the plan gives up speed, and with much less it is refused.
  settings.memory_bytes = roomy["peak_bytes"].get<int64_t>() - 1;
  const Json tight = plan();
  EXPECT_TRUE(tight["fits"]);
  EXPECT_LT(tight["tensor_bytes"], roomy["tensor_bytes"]);
  settings.memory_bytes = 1 << 20;
  EXPECT_THAT([&] { Trainer(tiny_model("grug_moe"), options, tiny_dataset()); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("the GPU has only")));
}

}  // namespace
}  // namespace zerodrift::test
