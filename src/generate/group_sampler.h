// The generator's client for training, evaluation and Policy::generate.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/progress.h"
#include "generate/generator.h"
#include "generate/stop_strings.h"
#include "zerodrift/environment.h"

namespace zerodrift {

// The batch of calls from outside a run. Training's count from 0, so these random keys are no
// run's.
inline constexpr int64_t kFreeStandingBatch = -1;

// How to complete a list of prompts. Completion c of prompt i has the random key
// (batch, p, c), where p is first_prompt + i * stride, or else the entry of `places` there.
struct GroupSampling {
  SamplingOptions options;  // without a key
  int64_t generations = 1;
  int64_t batch = 0;
  int64_t first_prompt = 0;
  int64_t stride = 1;
  std::vector<int64_t> places;
  StopStrings stop_strings;

  int64_t place_of(int64_t prompt) const {
    const int64_t place = first_prompt + prompt * stride;
    return places.empty() ? place : places[place];
  }
};

// Throws InputError if the options cannot be sampled with.
GroupSampling group_sampling(const Options& options, const ModelSpec& spec, int64_t batch,
                             int64_t first_prompt = 0);

// Submits a request for each completion of each group, and collects the results. With
// `park_at_stop` the completions are episodes, numbered in order from 0: each turn that ends is
// handed out, and its episode waits for feedback.
class GroupSampler {
 public:
  // The groups come with their rows and prompts, and with trajectories if those have prompts of
  // their own. The generator must have no other client.
  GroupSampler(Generator& generator, const std::shared_ptr<const Snapshot>& version,
               const GroupSampling& sampling, std::vector<TrajectoryGroup> groups);

  bool has_work() const { return generator_.has_work(); }
  bool awaits_feedback() const { return waiting_ > 0; }
  // Steps the generator, and returns whether that ran the model. Throws RunError if any logits are
  // not finite.
  bool step();
  // The turns that have ended since the last call.
  std::vector<Turn> take_turns() { return std::exchange(turns_, {}); }
  // For an episode that waits, and within its turn's room.
  void feed(Feedback feedback);
  SampledGroups take() { return std::move(sampled_); }

 private:
  struct Progress {
    std::string tail;  // for the stop strings
    Turn turn;         // the latest
  };

  Trajectory& trajectory_at(int64_t index) {
    return sampled_.groups[index / generations_].trajectories[index % generations_];
  }

  Generator& generator_;
  int64_t generations_;
  int64_t max_tokens_;
  bool episodes_;
  StopStrings stop_strings_;
  std::vector<Progress> progress_;  // by request
  std::vector<Turn> turns_;
  int64_t waiting_ = 0;
  SampledGroups sampled_;
  RequestId first_id_ = 0;  // the requests' ids are consecutive
  Activity activity_;
};

}  // namespace zerodrift
