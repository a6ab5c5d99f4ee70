#pragma once

#include <map>
#include <memory>
#include <vector>

#include "generate/prefix_tree.h"

namespace zerodrift {

// Its parent is its prompt.
struct Request : Sequence {
  RequestId id = 0;
  SamplingOptions options;
  std::shared_ptr<const Snapshot> version;
  Trajectory trajectory;
  bool parked = false;
};

// One step's work: at most one pass through the model, and then a token for some requests.
struct Schedule {
  struct Run {
    Sequence* sequence = nullptr;
    Range rows;
    Prefix* completed = nullptr;  // the sequence itself, if it is a prefix and ends with these rows
  };
  // A token that follows a shared prompt is drawn from its last_hidden, and any other from a row of
  // the pass.
  struct Draw {
    Request* request = nullptr;
    const Prefix* prompt = nullptr;
    int64_t row = 0;
    int64_t position = 0;  // of the new token, after the prompt
  };

  std::shared_ptr<const Snapshot> version;  // null if there is nothing to do
  TokenRows rows;
  std::vector<Run> runs;
  std::vector<Draw> draws;
  int64_t evictions = 0;
};

// Decides what runs next. The oldest requests that are not parked run, as many as fit in the cache
// at their greatest length, and their versions take turns. Each decoding request gets a row in
// every step, and prefill is chunked into the rows that remain. A request that finds no memory
// evicts the state of something idle or younger, which is computed again later.
class Scheduler {
 public:
  Scheduler(ModelCache& cache, const GeneratorLimits& limits) : cache_(cache), limits_(limits) {}

  RequestId add(Indices prompt, Indices own_prompt, SamplingOptions options,
                std::shared_ptr<const Snapshot> version);
  // Null if there is no such request.
  Request* find(RequestId id);
  std::unique_ptr<Request> remove(RequestId id);
  bool has_work() const;

  Schedule schedule();
  // Records that the schedule's pass has run, or forgets the states that a failed pass has spoiled.
  static void advance(const Schedule& schedule);
  static void discard(const Schedule& schedule);

 private:
  // The oldest that are not parked, for as long as they fit together; and the one that is next.
  struct Admitted {
    std::vector<Request*> running;
    const Request* next = nullptr;
  };
  Admitted admit() const;
  std::shared_ptr<const Snapshot> next_version(std::span<Request* const> running);
  // Each of these two takes its rows from `spare_rows`, and returns false if there is no memory.
  bool prefill_prompt(Request& request, int64_t& spare_rows, Schedule& schedule);
  bool continue_request(Request& request, int64_t& spare_rows, Schedule& schedule);
  // Gives a state to the first prefix on the way to this one that has yet to be run, and returns
  // it.
  Prefix& next_to_prefill(const std::shared_ptr<Prefix>& prefix, Schedule& schedule);
  void use_state(Sequence& sequence, Schedule& schedule);
  // Adds up to `most` of the sequence's `pending` tokens to the pass. False if there is no memory.
  bool run(Sequence& sequence, Indices pending, int64_t most, Schedule& schedule);
  Prefix* least_needed_prefix() const;
  bool evict_one(Schedule& schedule);

  ModelCache& cache_;
  GeneratorLimits limits_;
  PrefixTree prefixes_;
  std::vector<std::weak_ptr<Prefix>> cached_;  // all that have a state, and some that no longer do
  std::map<RequestId, std::unique_ptr<Request>> requests_;  // ids rise, so the oldest comes first
  RequestId next_id_ = 0;
  int64_t step_ = 0;
  const Snapshot* last_version_ = nullptr;  // only compared
};

}  // namespace zerodrift
