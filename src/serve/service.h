#pragma once

#include <map>
#include <set>
#include <thread>

#include "generate/generator.h"
#include "plan/memory_plan.h"
#include "policy/policy_store.h"
#include "sequence/agent_calls.h"
#include "serve/job.h"

namespace zerodrift {

// A generator that lasts as long as the policy, with a thread that steps it. Its memory is set
// aside by the plan, so it never waits for a training step. Thread-safe.
class Service {
 public:
  // `longest` bounds a prompt with its reply. Episodes have the cores before `preemption`'s work.
  Service(PolicyStore& policy, const MemoryPlan& plan, int64_t longest, Preemption& preemption);
  ~Service();
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  int64_t longest() const { return longest_; }
  const ModelSpec& spec() const { return policy_.model().spec(); }

  // Outside an episode, a job takes the live version when its turn comes. Throws InputError if it
  // cannot be run.
  JobId submit(ServiceJob job);
  // Frees what the job holds. Its unfinished choices get no more output. Unless it was accepted, an
  // episode forgets it, so that a client that tries again gets the same reply.
  void abort(JobId id);
  // Makes a finished job a part of its episode, once the client is sure to get its reply.
  void accept(JobId id);
  // The choices that are waiting or running.
  int64_t choices() const;

  // An episode's jobs all run on `version`, with the filter, seed and key of `run`.
  EpisodeId open_episode(std::shared_ptr<const Snapshot> version, const SamplingOptions& run);
  // Ends its jobs with an error, and returns the calls of those that were accepted.
  std::vector<AgentCall> close_episode(EpisodeId id);

 private:
  struct Episode {
    std::shared_ptr<const Snapshot> version;
    SamplingOptions run;
    std::set<int64_t> seeds;  // of its calls, accepted or not
    std::vector<AgentCall> calls;
  };
  struct Choice {
    std::shared_ptr<const ServiceJob> job;
    ChoiceOutput output;  // not yet delivered
    std::string tail;     // for the stop strings
  };
  struct Unaccepted {
    EpisodeId episode = 0;
    std::vector<AgentCall> calls;  // by choice
  };

  // All but run() need the lock.
  void check(const ServiceJob& job) const;
  void start(JobId id, const std::shared_ptr<const ServiceJob>& job,
             const std::shared_ptr<const Snapshot>& version);
  void start_waiting();
  void take_output(RequestOutput output);
  void drop(JobId id, const std::string& error);
  void run();

  PolicyStore& policy_;
  Preemption& preemption_;
  int64_t longest_;
  int64_t sequences_;
  Generator generator_;

  mutable std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::map<JobId, std::shared_ptr<const ServiceJob>> waiting_;  // these hold no version
  std::map<RequestId, Choice> running_;
  std::map<EpisodeId, Episode> episodes_;
  std::map<JobId, Unaccepted> unaccepted_;
  std::set<std::shared_ptr<Inbox>> to_wake_;
  int64_t next_id_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace zerodrift
