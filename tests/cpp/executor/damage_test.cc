// Bytes that are damaged between ranks are sent again, and change no bit of the run.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "executor/cluster.h"
#include "support/dice.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

constexpr size_t kRowBytes = sizeof(float) * 19;  // of Snowball's residual stream
constexpr size_t kSliceBytes = kRowBytes * 23;    // of one projection of an expert

Options packed_options() {
  Options options = tiny_options();
  options.max_steps = 2;
  options.prompts_per_step = 5;
  options.pack_tokens = 40;
  return options;
}

class RanksDamage : public testing::Test {
 protected:
  void expect_unbroken_run(const Split& split, const Tampering& tampering) {
    Job whole(job_.options, job_.model);
    whole.train();
    train_on(split, job_, false, tampering);
    EXPECT_EQ(portable_record(job_), portable_record(whole));
  }

  // Spoils the first message that `rank` receives on `channel` with a size that `chosen` accepts.
  void expect_one_repair(const Split& split, int rank, Channel channel,
                         const std::function<bool(size_t)>& chosen,
                         const std::function<void(std::span<std::byte> arrived)>& spoil = flip) {
    std::atomic<bool> armed = false;
    job_.callbacks.on_start = [&](int64_t) { armed = true; };
    expect_unbroken_run(split, [&](const Exchange& call, const auto& deliver) {
      deliver();
      for (const Message& message : call.receives) {
        if (call.rank != rank || call.channel != channel || !chosen(message.bytes.size())) continue;
        if (armed.exchange(false)) spoil(message.bytes);
      }
    });
    const Json repeated = job_.column("metrics.jsonl", "bytes_sent/repeated");
    EXPECT_GT(repeated[0], 0);
    EXPECT_EQ(repeated[1], 0);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "failed a checksum, and was sent again",
                        job_.notices);
  }

  static void flip(std::span<std::byte> bytes) { bytes[bytes.size() / 2] ^= std::byte{1}; }
  static bool is_slice(size_t bytes) { return bytes == kSliceBytes; }

  Job job_{packed_options(), tiny_model("grug_moe")};
};

TEST_F(RanksDamage, AFlippedBitInAGradientIsRepaired) {
  expect_one_repair({3, 1, 1}, 1, Channel::kGradients, is_slice);
}

// On this channel, a learner that does not sample gets no other tensors.
TEST_F(RanksDamage, AFlippedBitInATokenExchangeIsRepaired) {
  expect_one_repair({3, 2, 1}, 1, Channel::kMain,
                    [](size_t bytes) { return bytes % kRowBytes == 0 && bytes > 10 * kRowBytes; });
}

TEST_F(RanksDamage, AFlippedBitInGatheredWeightsIsRepaired) {
  expect_one_repair({3, 1, 1}, 0, Channel::kPrefetch, is_slice);
}

TEST_F(RanksDamage, APublishedSliceThatIsCutShortIsRepaired) {
  expect_one_repair({4, 1, 2, 2}, 3, Channel::kMain, is_slice, [](std::span<std::byte> bytes) {
    std::ranges::fill(bytes.last(8), std::byte{0});
  });
}

TEST_F(RanksDamage, SlicesThatChangePlacesAreRepaired) {
  bool swapped = false;
  expect_unbroken_run({2, 1, 1}, [&](const Exchange& call, const auto& deliver) {
    deliver();
    std::vector<std::span<std::byte>> slices;
    for (const Message& message : call.receives) {
      if (is_slice(message.bytes.size())) slices.push_back(message.bytes);
    }
    if (slices.size() < 2 || std::exchange(swapped, true)) return;
    std::ranges::swap_ranges(slices[0], slices[1]);
  });
  EXPECT_GT(job_.column("metrics.jsonl", "bytes_sent/repeated")[0], 0);
}

// Orders, replies, sizes, checksums, verdicts and the checkpoints' pieces are all among them.
TEST_F(RanksDamage, RandomBitsAnywhereChangeNothing) {
  job_.options.save_steps = 1;
  job_.options.beta = 0.1;
  std::mutex mutex;
  Dice dice(1);
  std::map<std::pair<int, Channel>, int> spared;  // calls to come, so that a repair can succeed
  int flips = 0;
  expect_unbroken_run({6, 2, 2, 2}, [&](const Exchange& call, const auto& deliver) {
    deliver();
    const std::lock_guard lock(mutex);
    int& left = spared[{call.rank, call.channel}];
    if (call.receives.empty() || --left > 0) return;
    left = static_cast<int>(dice.between(4, 9));
    const auto bytes = call.receives[dice.between(0, std::ssize(call.receives) - 1)].bytes;
    bytes[dice.between(0, std::ssize(bytes) - 1)] ^= std::byte{1} << dice.between(0, 7);
    ++flips;
  });
  EXPECT_GT(flips, 200);
}

TEST_F(RanksDamage, ThatNeverEndsIsNamedAndTheJobCanBeResumed) {
  job_.options.save_steps = 1;
  std::atomic<bool> armed = false;
  job_.callbacks.on_save = [&](const Path&) { armed = true; };
  const auto tampering = [&](const Exchange& call, const auto& deliver) {
    deliver();
    for (const Message& message : call.receives) {
      if (armed && call.rank == 1 && is_slice(message.bytes.size())) flip(message.bytes);
    }
  };
  const auto body = [&](int) {
    Trainer(job_.model, job_.options, job_.dataset).train(job_.callbacks);
  };
  EXPECT_EQ(run_ranks(2, body, tampering),
            "rank 1: what rank 0 sent failed its checksum 4 times in a row");
  EXPECT_EQ(job_.resume().weights_digest, Job(job_.options, job_.model).train().weights_digest);
}

// Flips a bit of an expert slice that `rank` receives, as its memory might once the slice has
// passed its checksum. It does so while `times` is above 0, and counts that down.
Tampering after_the_checksum(int rank, size_t slice_bytes, std::atomic<int>& times) {
  const auto slice = std::make_shared<std::span<std::byte>>();
  return [=, &times](const Exchange& call, const auto& deliver) {
    deliver();
    if (call.rank != rank) return;
    if (!slice->empty() && times > 0) {
      slice->front() ^= std::byte{1};
      --times;
    }
    const auto found = std::ranges::find_if(
        call.receives, [&](const Message& message) { return message.bytes.size() == slice_bytes; });
    *slice = found == call.receives.end() ? std::span<std::byte>() : found->bytes;
  };
}

TEST(RanksPublication, ThatFailsOnceIsSentAgainAndCostsNoStep) {
  for (const auto& [dtype, slice_bytes] :
       {std::pair("float32", kSliceBytes), {"bfloat16", kSliceBytes / 2}}) {
    Job whole(in_mode(packed_options(), dtype), tiny_model("grug_moe"));
    whole.train();
    const Job job(whole.options, whole.model);
    std::atomic<int> times = 1;
    train_on({4, 1, 2, 2}, job, false, after_the_checksum(3, slice_bytes, times));
    EXPECT_EQ(portable_record(job), portable_record(whole));
    for (const char* words : {"Version 1 is sent again", "rank 3", "_proj.weight"}) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, words, job.notices);
    }
  }
}

TEST(RanksPublication, ThatAlwaysFailsIsNamedAndTheOldVersionStillServes) {
  Job whole(tiny_options(), tiny_model("grug_moe"));
  const std::string last_digest = whole.train().weights_digest;
  Job first_step(tiny_options(), whole.model);
  first_step.options.stop_after_steps = 1;
  Trainer reference(first_step.model, first_step.options, first_step.dataset);
  reference.train(first_step.callbacks);
  const Rollout expected = reference.policy().generate(whole.dataset.prompts, whole.options);

  Job job(tiny_options(), whole.model);
  job.options.save_steps = 1;
  std::atomic<int> times = 0;
  job.callbacks.on_save = [&](const Path& folder) {
    if (folder.filename() == "checkpoint-1") times = 3;
  };
  const auto body = [&](int) {
    Trainer trainer(job.model, Split{4, 1, 2, 2}.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); },
                           {"version 2 was not published in 3 tries", "version 1 still serves",
                            "rank 3", "_proj.weight"});
    EXPECT_EQ(trainer.policy().version(), 1);
    EXPECT_TRUE(trainer.policy().generate(job.dataset.prompts, job.options) == expected);
    EXPECT_EQ(trainer.resume(job.callbacks).weights_digest, last_digest);
  };
  EXPECT_EQ(run_ranks(4, body, after_the_checksum(3, kSliceBytes, times)), "");
}

TEST(RanksPublication, WeightsThatWereNeverPublishedAreNotSaved) {
  const Job job(tiny_options(), tiny_model("grug_moe"));
  std::atomic<int> times = 3;
  const auto body = [&](int) {
    // The one learner has all the weights, so it could write them without asking another rank.
    Trainer trainer(job.model, Split{2, 1, 1}.applied_to(job.options), job.dataset);
    expect_error<RunError>([&] { trainer.train(job.callbacks); }, {"version 0 still serves"});
    expect_error<RunError>([&] { trainer.policy().save(job.folder / "model"); }, {"ahead"});
  };
  EXPECT_EQ(run_ranks(2, body, after_the_checksum(1, kSliceBytes, times)), "");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "No checkpoint could be saved", job.notices);
}

}  // namespace
}  // namespace zerodrift::test
