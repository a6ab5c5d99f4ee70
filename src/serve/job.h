// What a client asks of the service, and what it gets back.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "generate/request.h"

namespace zerodrift {

using JobId = int64_t;
using EpisodeId = int64_t;

enum class Finish : uint8_t { kNotYet, kStopToken, kStopString, kLength, kError };

struct ServedToken {
  TokenScore token;
  std::vector<TokenScore> alternatives;
};

// The new tokens of one of a job's choices.
struct ChoiceOutput {
  JobId job = 0;
  int64_t choice = 0;  // by prompt, then generation
  int64_t version = 0;
  std::vector<ServedToken> tokens;
  Finish finish = Finish::kNotYet;
  std::string error;  // which ends all of the job's choices
};

// Where outputs wait for their client. Thread-safe.
class Inbox {
 public:
  void put(ChoiceOutput output) {
    const std::lock_guard lock(mutex_);
    outputs_.push_back(std::move(output));
  }
  // Apart from put(), so that a step wakes its reader only once.
  void wake() { filled_.notify_all(); }
  // Empty if nothing has come by then.
  std::vector<ChoiceOutput> take(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    filled_.wait_for(lock, patience, [&] { return !outputs_.empty(); });
    return std::exchange(outputs_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::vector<ChoiceOutput> outputs_;
};

// One version completes each prompt `generations` times. Outside an episode, the draws are those
// that Policy::generate makes for the same prompts and seed.
struct ServiceJob {
  std::vector<Tokens> prompts;
  int64_t generations = 1;
  SamplingOptions options;  // without a key
  std::vector<std::string> stop_strings;
  std::shared_ptr<const std::vector<std::string>> spellings;  // by token, for the stop strings
  bool streams = false;  // otherwise a choice's tokens all come with its end
  // In an episode the filter is the run's, and the seed only tells equal requests apart.
  std::optional<EpisodeId> episode;
  // Set in a replay, whose seed is used as it is: whether a stop ended the recorded reply.
  std::optional<bool> recorded_finished;
  std::shared_ptr<Inbox> inbox;
};

}  // namespace zerodrift
