#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "executor/worker_group.h"
#include "serve/agent.h"

namespace zerodrift {

// An update whose gradient or result was not finite. Nothing has changed.
class UpdateRefused : public RunError {
 public:
  using RunError::RunError;
};

// All the heavy work on a policy, as messages to its workers. One process is a world of one worker,
// so each operation here is the same for any number of ranks. Every rank builds one, together;
// after that only rank 0 uses it, inside together().
class Executor {
 public:
  // Checks that all ranks have loaded the same weights, and an adapter its own base.
  explicit Executor(const WorkerContext& context);

  template <class Lead>
  auto together(const std::string& name, const Lead& lead) {
    check_ranks_are_free();
    return workers_.together(name, lead);
  }

  const PolicyStore& policy() const { return context_.policy; }

  // Samples with the live version. The result is deferred if only other ranks are at work on it,
  // and must then be taken before the next sample() or commit().
  std::future<SampledGroups> sample(rpc::Sample request);
  // The same for episodes. The result is deferred, and another thread may take it while this one
  // learns. It throws Stopped once `cancelled`, which is polled, has returned true.
  std::future<SampledGroups> play(rpc::Sample request, std::shared_ptr<Environment> environment,
                                  std::function<bool()> cancelled = {});
  // The same for an agent, whose requests the service answers.
  std::future<SampledGroups> play(rpc::Sample request, std::shared_ptr<Agent> agent,
                                  std::function<bool()> cancelled);
  std::vector<GroupScores> score(const rpc::Score& request);
  // See generate/route_margins.h. Only in one process.
  std::vector<float> route_margins(const Tokens& tokens);

  // Throws InputError unless this rank serves.
  Service& service();

  // Gradients and moments exist between these two. The calls after them need those.
  void begin_run(bool new_reference);
  void end_run();
  // What the user should be told of the commits and restores since the last call.
  std::vector<std::string> take_notices() { return std::exchange(notices_, {}); }

  // Moves the KL reference towards the live weights, under sync_ref_model.
  void sync_reference();
  // Takes the gradient of the batch's loss under the live version.
  BackwardResult forward_backward(TrainingBatch batch);

  struct Commit {
    int64_t version = 0;  // to publish
    int64_t step = 0;     // from 1
    double learning_rate = 0;
    std::function<void()> last_check;  // may throw; no other version is published meanwhile
  };
  // Applies that gradient with AdamW, publishes the result, adds to `metrics` and returns the new
  // digest. Throws VersionTaken or UpdateRefused if it has changed nothing for those reasons.
  Digest commit(const Commit& commit, Metrics& metrics);

  // Publishes a change that `prepare` works out from the whole model, so only in one process.
  void apply_weight_update(int64_t version,
                           const std::function<PreparedUpdate(const MasterWeights&)>& prepare);

  // Throws InputError unless all who write checkpoints see this folder.
  void check_shared_folder(const Path& folder);
  // These two write a checkpoint's files, and return the digests of any that they have hashed.
  // The first saves the live version in FP32; a reference that moves is stored with the moments.
  std::vector<FileDigest> write_weights(const Path& folder);
  std::vector<FileDigest> write_moments(const Path& folder);
  void read_moments(const Path& folder, bool with_reference = true);
  // Goes back or forward to a saved version. Throws InputError, and changes nothing, if the weights
  // in `folder` do not have this digest.
  void restore(const Path& folder, int64_t version, const std::string& digest);

 private:
  struct Published {
    Digest digest;
    int64_t slices_verified = 0;
    double seconds = 0;
  };

  Range everyone() const { return {0, context_.layout.size()}; }
  Range learners() const { return context_.layout.learners(); }
  void verify_loaded_weights();
  void check_master_is_live() const;
  void check_ranks_are_free() const;
  std::future<SampledGroups> start_playing(rpc::Sample request, Environment& environment,
                                           std::function<bool()> cancelled);
  double norm(const std::vector<std::vector<double>>& replies, const char* what) const;
  // Commits the workers' pending update, and makes it live. `if_unfinished` is what later calls are
  // told if that fails half-way.
  Published publish(int64_t version, const std::vector<ParameterId>& changed,
                    const char* if_unfinished);
  int64_t stage_and_verify(int64_t version);
  void measure_traffic(Metrics& metrics);
  void advise_packs(const Metrics& metrics);
  // Takes over a request to stop that was made on another rank.
  void poll_stops();

  WorkerContext context_;
  PreparedUpdate pending_;  // the local worker's; guarded by the policy's lock
  WorkerGroup workers_;
  std::atomic<bool> ranks_in_episodes_ = false;
  std::vector<std::string> notices_;
  // The last batch, while the run has yet to be told what pack_tokens would save.
  struct Unpacked {
    int64_t groups = 0;
    int64_t rows = 0;
  };
  std::optional<Unpacked> unpacked_;
  std::optional<Service> service_;
};

}  // namespace zerodrift
