// What only the executor can check.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "api/inspect.h"
#include "cuda/executor.h"
#include "cuda/gpu_cases.h"
#include "cuda/instructions.h"
#include "executor/cluster.h"
#include "plan/planner.h"
#include "support/job.h"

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

using Case = std::pair<const OpCase*, Arithmetic>;

// A kernel that lacks a barrier may also crash, so this runs in a process of its own.
void abort_on_a_difference(const Site& removed, const std::vector<Case>& cases) {
  settings.removed = removed;
  for (const auto& [op, arithmetic] : cases) {
    for (const Order order : {Order::kAscending, Order::kDescending}) {
      settings.order = order;
      if (!difference_on_cuda(*op, arithmetic).empty()) std::abort();
    }
  }
}

// The shuffled order has run as `hopper`, so these play the other GPU.
TEST_F(Executor, TheTablePassesInBothOrdersAndFailsWithoutAnyOneBarrier) {
  settings.tensor_cores = Arithmetic::kAmpere;
  std::map<Site, std::vector<Case>> reached_by;
  for (const OpCase& op : gpu_cases()) {
    for (const Arithmetic arithmetic : op.arithmetics()) {
      if (arithmetic == Arithmetic::kHopper) continue;
      executor::barriers_reached.clear();
      for (const Order order : {Order::kAscending, Order::kDescending}) {
        settings.order = order;
        ASSERT_EQ(difference_on_cuda(op, arithmetic), "");
      }
      for (const Site& site : executor::barriers_reached)
        reached_by[site].emplace_back(&op, arithmetic);
    }
  }
  EXPECT_EQ(std::ssize(reached_by), barriers_in_the_source());
  for (const auto& [site, cases] : reached_by) {
    EXPECT_DEATH(abort_on_a_difference(site, cases), "") << site.file << ":" << site.line;
  }
}

TEST_F(Executor, AnAsynchronousCopyLandsOnlyWhenItIsWaitedFor) {
  alignas(16) const std::array<uint32_t, 4> source = {1, 2, 3, 4};
  std::vector<uint32_t> seen;
  executor::run({1, 32, 16}, [&] {
    if (executor::running.thread.x > 0) return;
    const auto* words = static_cast<const uint32_t*>(executor::running.shared);
    executor::copy_async(executor::running.shared, source.data(), 4);
    executor::commit_copies();
    for (const int pending : {1, 0}) {
      executor::wait_copies(pending);
      seen.insert(seen.end(), words, words + 2);
    }
  });
  EXPECT_THAT(seen, testing::ElementsAre(~0U, ~0U, 1, 0));
}

TEST_F(Executor, StopsAMatrixLoadThatIsMisalignedOrHasABankConflict) {
  const auto load_with_pitch = [](size_t bytes) {
    executor::run({1, 32, 4096}, [&] {
      uint32_t registers[4];
      executor::load_matrices(
          false, registers,
          static_cast<std::byte*>(executor::running.shared) + bytes * executor::running.thread.x);
    });
  };
  load_with_pitch(16);
  EXPECT_DEATH(load_with_pitch(8), "no chunk");
  EXPECT_DEATH(load_with_pitch(128), "bank conflict");
}

TEST_F(Executor, TheProbeRefusesAGpuOfAnotherOrAnUnknownArithmetic) {
  const auto refusal = [](const char* text) {
    return testing::ThrowsMessage<InputError>(testing::HasSubstr(text));
  };
  const auto open = [] { make_device("cuda", 1, Arithmetic::kHopper); };
  EXPECT_NO_THROW(open());
  settings.tensor_cores = Arithmetic::kAmpere;
  EXPECT_EQ(native_arithmetic(), Arithmetic::kAmpere);
  EXPECT_THAT(open, refusal("this GPU's tensor cores compute 'ampere'"));
  settings.tensor_cores = Arithmetic::kPortable;
  EXPECT_THAT(open, refusal("unknown arithmetic"));
  EXPECT_THAT([] { native_arithmetic(); }, refusal("unknown arithmetic"));
  EXPECT_NO_THROW(make_device("cuda", 1));
}

TEST_F(Executor, ARunOnAnAmpereGpuIsResumedAndVerifiedOnTheCpu) {
  settings.tensor_cores = Arithmetic::kAmpere;
  Options options = in_mode(tiny_options(), "ampere");
  options.max_steps = 2;
  options.max_completion_length = 4;
  const Job whole(options);
  whole.train();

  Job job(in_mode(options, "native"));
  job.options.device = "cuda";
  job.options.stop_after_steps = 1;
  job.train();
  job.options.device = "cpu";
  job.options.arithmetic = "ampere";
  job.options.stop_after_steps.reset();
  job.resume();
  EXPECT_EQ(job.record(), whole.record());
  EXPECT_EQ(verify_run({job.folder.path()}), 2);
}

TEST_F(Executor, PortableBfloat16OnAGpuIsToldThatNativeIsFaster) {
  for (const std::string mode : {"float32", "bfloat16", "native"}) {
    Job job(in_mode(tiny_options(), mode), tiny_model("llama"));
    job.options.device = "cuda";
    job.options.max_steps = job.options.max_completion_length = 1;
    std::string notices;
    job.callbacks.on_notice = [&](const std::string& text) { notices += text; };
    job.train();
    EXPECT_EQ(notices.find("arithmetic native is faster") != std::string::npos, mode == "bfloat16")
        << mode;
  }
}

// The device holds each run to its plan, and tensor cores stage their operands besides.
TEST_F(Executor, ThePlanCoversWhatTensorCoresStage) {
  bool passes_portable_plan = false;
  for (const int64_t tokens : {32, 1000}) {
    Options options = in_mode(tiny_options(), "hopper");
    options.micro_batch_tokens = tokens;
    options.max_steps = 1;
    options.max_completion_length = 3;
    options.ignore_eos = true;
    Rig rig(tiny_model("qwen3_moe"), options, make_device("cuda", 1, Arithmetic::kHopper));
    const auto plan_on = [&](const Device& device) {
      return Planner(rig.model, device, options).training(options, training_workload(options, 70));
    };
    const MemoryPlan plan = plan_on(*rig.device);
    rig.limits = plan.limits;
    rig.train(tiny_dataset({70, 70}));
    EXPECT_LE(rig.device->memory_use().peak, plan.tensor_peak);
    passes_portable_plan |=
        rig.device->memory_use().peak > plan_on(*make_device("cuda", 1)).tensor_peak;
  }
  EXPECT_TRUE(passes_portable_plan);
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

// The executor's "device memory" is the host's, so threads can stand in for a CUDA-aware MPI too.
TEST_F(Executor, RanksGiveTheCpuDigestThroughPinnedBuffersAndWithout) {
  Options options = in_mode(tiny_options(), "bfloat16");
  options.max_steps = 1;
  options.max_completion_length = 3;
  options.save_steps = 0;
  options.pack_tokens = 20;
  const std::string expected = Job(options).train().weights_digest;
  options.device = "cuda";
  std::map<bool, int64_t> host_copies;
  for (const bool aware : {false, true}) {
    options.cuda_aware_mpi = aware;
    executor::counts = {};
    EXPECT_EQ(train_on({3, 2, 1}, Job(options)).weights_digest, expected);
    host_copies[aware] = executor::counts.pinned_copies + executor::counts.pageable_copies;
  }
  EXPECT_GT(host_copies[false], host_copies[true] + 100);
}

}  // namespace
}  // namespace zerodrift::test
