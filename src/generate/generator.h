#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "generate/scheduler.h"

namespace zerodrift {

// Continuous batching. Requests come and go between steps, each with its own sampling options and
// its own version of the weights. A request's tokens and log-probs depend on nothing else that the
// generator is doing.
//
// One thread at a time calls step(). Any thread may call the rest, and does not wait for a step.
class Generator {
 public:
  // Allocates the cache. Every version that it is given must have this precision.
  Generator(Device& device, const Model& model, Precision precision, const GeneratorLimits& limits,
            const StopFlag* stop = nullptr, ExpertDispatcher* dispatcher = nullptr);

  // The request holds `version` until it ends. Throws InputError if it could never fit the limits.
  // `own_prompt` continues the prompt, and is not shared with other requests.
  RequestId submit(Indices prompt, SamplingOptions options, std::shared_ptr<const Snapshot> version,
                   Indices own_prompt = {});
  // Appends the environment's tokens to a parked request, and lets it run again. Throws InputError,
  // and leaves it parked, unless max_tokens has room for them and for one token more.
  void feed(RequestId id, Indices tokens);
  // Ends a request, running or parked, and returns what it had. Absent if it has already ended.
  std::optional<Trajectory> abort(RequestId id);

  // Keeps the request's prompt cached for later prompts that begin with it, as long as the memory
  // is not needed. `holder` has one at a time, and with it that version.
  void hold_prompt(int64_t holder, RequestId id);
  void release_prompt(int64_t holder);

  // Whether any request is neither parked nor ended.
  bool has_work() const;
  // At most one pass through the model, and a token for each request that is then ready for one.
  // If it throws, no request has changed.
  StepOutput step();

 private:
  Tensor forward(const Runtime& runtime, const TokenRows& rows);
  // Both by draw.
  struct Drawn {
    std::vector<TokenScore> tokens;
    std::vector<std::vector<TokenScore>> alternatives;
  };
  Drawn execute(const Schedule& schedule);
  void draw(const Schedule& schedule, Drawn& drawn);
  void discard(std::unique_ptr<Request> request);
  RequestOutput append(Request& request, const TokenScore& token);

  Device& device_;
  const Model& model_;
  Precision precision_;
  GeneratorLimits limits_;
  const StopFlag* stop_;
  ExpertDispatcher* dispatcher_;
  RopeTables rope_;
  ModelCache cache_;
  std::unique_ptr<StepGraph> decode_graph_;

  // Guards the rest. While `stepping_`, the cache and the sequences' states belong to step().
  mutable std::mutex mutex_;
  Scheduler scheduler_;
  bool stepping_ = false;
  std::vector<std::unique_ptr<Request>> aborted_;     // during this step, which may be using them
  std::map<int64_t, std::unique_ptr<Request>> held_;  // these have only a parent and a version
};

}  // namespace zerodrift
