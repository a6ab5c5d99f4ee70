#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "kernels/arguments.h"
#include "sequence/trajectory.h"

namespace zerodrift {

using RequestId = int64_t;

struct SamplingOptions {
  Filter filter;
  int64_t max_tokens = 1;  // after the prompt, fed tokens included
  std::vector<int64_t> stop_tokens;
  // At a stop token, park the request to be fed instead of ending it.
  bool park_at_stop = false;
  // A token's random number follows from these two and its position after the prompt.
  int64_t seed = 0;
  std::array<int64_t, 3> key{};
  int64_t alternatives = 0;  // how many of the likeliest tokens to report beside each one drawn
};

enum class RequestStatus : uint8_t {
  kRunning,
  kParked,  // until feed() or abort()
  kDone,    // at a stop token or at max_tokens
  kFailed,  // the logits were not finite, so there is no new token
};

// What a step did for one request.
struct RequestOutput {
  RequestId id = 0;
  RequestStatus status = RequestStatus::kRunning;
  TokenScore token;
  std::optional<Trajectory> trajectory;  // so far, unless it is still running
  // The likeliest first. One that top-k, top-p or min-p removes has the logprob -infinity.
  std::vector<TokenScore> alternatives;
};

struct StepOutput {
  std::vector<RequestOutput> requests;  // those that drew a token, oldest first
  int64_t rows = 0;                     // that went through the model, in one pass
  int64_t evictions = 0;                // states dropped to make room
};

// What a generator may hold. None of it changes a bit.
struct GeneratorLimits {
  int64_t rows = 1;       // in one pass; at least `sequences`
  int64_t head_rows = 1;  // of logits at once
  int64_t sequences = 1;  // running at once
  int64_t prefixes = 2;   // whose state is cached at once; at least 2
  int64_t pages = 0;      // of cache, in a layer that sees all earlier positions
  int64_t positions = 0;  // in a prompt with its completion
  int64_t parked = 0;     // requests that can keep their state besides those
  // A request runs if the cache has room for this many more of its tokens, or for all that it may
  // have. If it then grows past that, it evicts younger ones.
  int64_t lookahead = std::numeric_limits<int32_t>::max();
};

}  // namespace zerodrift
