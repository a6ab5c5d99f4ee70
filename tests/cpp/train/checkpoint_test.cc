// Nothing lost: a failed save or a damaged checkpoint is reported, and the one before it resumes.
#include <sys/resource.h>

#include <csignal>

#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// While it lives, no file grows past `bytes`, as on a disk that has filled up.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class Checkpoints : public testing::TestWithParam<bool> {
 protected:
  Checkpoints() {
    job_.options.save_steps = 1;
    job_.options.rollout_ahead = 1;
  }

  void expect_unbroken_result() const {
    const Job unbroken(job_.options);
    unbroken.train();
    EXPECT_EQ(job_.record(), unbroken.record());
  }

  // Trains until the disk fills, after the first checkpoint, at `spare` bytes past one file's size.
  void fill_disk_at(const Path& file, int64_t spare) {
    Trainer trainer(job_.model, job_.options, job_.dataset);
    Callbacks callbacks = job_.callbacks;
    std::optional<FullDisk> disk;
    callbacks.on_save = [&](const Path&) {
      disk.emplace(fs::file_size(job_.folder / file) + spare);
    };
    trainer.train(callbacks);
  }

  Job job_{with_adapters(tiny_options(), GetParam())};
};

TEST_P(Checkpoints, AFullDiskDuringASaveKeepsThePreviousOneEvenWhenOnlyOneIsKept) {
  job_.options.save_total_limit = 1;
  expect_error<RunError>([&] { fill_disk_at("checkpoint-1/optimizer.safetensors", -100); },
                         {"cannot write", "optimizer.safetensors", "File too large"});
  EXPECT_EQ(list_folder(job_.folder.path()),
            (Names{".lock", "checkpoint-1", "experts.jsonl", "metrics.jsonl", "rollouts.jsonl",
                   "run.json"}));
  job_.resume();
  expect_unbroken_result();
  EXPECT_FALSE(fs::exists(job_.folder / "checkpoint-2"));
}

TEST_P(Checkpoints, AFullDiskInTheMiddleOfALogLineLosesAndTearsNothing) {
  expect_error<RunError>([&] { fill_disk_at("rollouts.jsonl", 100); },
                         {"cannot write", "rollouts.jsonl"});
  job_.resume();
  expect_unbroken_result();
}

TEST_P(Checkpoints, AFlippedBitOrALossInAnyFileIsNamedAndThePreviousOneResumes) {
  job_.options.stop_after_steps = 2;
  job_.train();
  job_.options.stop_after_steps.reset();
  const Path newest = job_.folder / "checkpoint-2";
  const Names files = list_folder(newest);
  ASSERT_GE(files.size(), 5);
  for (const std::string& name : files) {
    const std::string whole = read_file(newest / name);
    flip_bit(newest / name, static_cast<int64_t>(whole.find_first_of("12", whole.size() / 2)));
    expect_error([&] { job_.resume(); }, {name, "checkpoint-1"});
    fs::remove(newest / name);
    expect_error([&] { job_.resume(); }, {name + " is missing", "checkpoint-1"});
    if (name != files.back()) put_file(newest / name, whole);
  }
  job_.resume(job_.folder / "checkpoint-1");
  expect_unbroken_result();
}

TEST_P(Checkpoints, WhatAKillLeavesHalfWrittenOrHalfReplacedIsPutRight) {
  job_.options.stop_after_steps = 1;
  job_.train();
  job_.options.stop_after_steps.reset();
  put_file(job_.folder / ".staging/stray.safetensors.partial", "half");
  put_file(job_.folder / ".removing/state.json", "half");
  fs::rename(job_.folder / "checkpoint-1", job_.folder / ".replaced-checkpoint-1");
  job_.resume();
  expect_unbroken_result();
  EXPECT_EQ(list_folder(job_.folder / "checkpoint-2"), list_folder(job_.folder / "checkpoint-1"));
}

INSTANTIATE_TEST_SUITE_P(Adapted, Checkpoints, testing::Bool(), testing::PrintToStringParamName());

}  // namespace
}  // namespace zerodrift::test
