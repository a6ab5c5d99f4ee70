#pragma once

#include <functional>
#include <future>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "learn/gate.h"

namespace zerodrift {

struct Sampled {
  Rollout rollout;
  std::optional<Drift> drift;
};

// The heavy work of a run, done by this process or by many ranks. The training loop is the same
// either way.
class Crew {
 public:
  virtual ~Crew() = default;

  // Samples with the live version and, if `gated` names a group, has the learner score that one
  // under the same version. A deferred result means that other ranks are at work on it; it must be
  // taken before the next sample() or commit().
  virtual std::future<Sampled> sample(std::vector<Group> prompts, int64_t batch,
                                      std::optional<int64_t> gated) = 0;

  // Under the KL reference.
  virtual std::vector<GroupScores> score_reference(const Filter& filter,
                                                   std::span<const Group> groups) = 0;

  // Takes the gradient under the live version.
  virtual Lesson learn(std::span<const Example> examples) = 0;

  struct Commit {
    int64_t version = 0;  // to publish
    int64_t step = 0;     // from 1
    double learning_rate = 0;
    std::function<void()> last_check;  // may throw; no other version is published meanwhile
  };
  // Applies that gradient, adds to `metrics`, and returns the new digest.
  virtual Digest commit(const Commit& commit, Metrics& metrics) = 0;

  // Throws InputError unless all who write checkpoints see this folder.
  virtual void check_reach(const Path& /*folder*/) {}
  virtual void write_moments(const Path& folder) = 0;
  // Loads a checkpoint's moments and weights, and publishes them if they have `digest`.
  virtual void restore(const Path& folder, int64_t version, const std::string& digest) = 0;
};

}  // namespace zerodrift
