// Threads that stand in for the ranks of a job.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "support/job.h"

namespace zerodrift::test {

// One call of Communicator::exchange. A checked transfer makes two: its messages, each peer's with
// a checksum after them, and then verdicts of one byte.
struct Exchange {
  int rank = 0;
  Channel channel = Channel::kMain;
  std::span<const Message> sends;
  std::span<const Message> receives;
};

// Runs around each exchange, and may spoil what is received. It must call `deliver`.
using Tampering = std::function<void(const Exchange&, const std::function<void()>& deliver)>;

// Runs body(rank) on `size` threads, whose world() joins them. A send waits for its receive, as
// MPI's may, so a protocol that relies on buffering deadlocks here. Returns the reason for which
// the job was aborted, or "" if it was not; a deadlock and a mismatch of sizes abort it too.
std::string run_ranks(int size, const std::function<void(int rank)>& body,
                      const Tampering& tampering = {});

struct Split {
  int ranks = 1;
  int64_t expert_parallel = 1;
  int64_t sampler_ranks = 0;
  std::optional<int64_t> sampler_expert_parallel;

  Options applied_to(Options options) const;
  std::string name() const;
};

// Trains or resumes `job` on those ranks, and expects all to report the same outcome.
Outcome train_on(const Split& split, const Job& job, bool resume = false,
                 const Tampering& tampering = {});

// The job's record, without the metrics that only a job of many ranks has.
std::string portable_record(const Job& job);

// Snowball with a router bias that sends every token to experts 0 and 1, or with `active` 1 to 0.
Path lopsided_snowball(int64_t active);

}  // namespace zerodrift::test
