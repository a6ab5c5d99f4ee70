// The generator's client for training, evaluation and Policy::generate.
#pragma once

#include <memory>
#include <vector>

#include "base/progress.h"
#include "generate/generator.h"
#include "generate/stop_strings.h"

namespace zerodrift {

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
};

// Throws InputError if the options cannot be sampled with.
GroupSampling group_sampling(const Options& options, const ModelSpec& spec, int64_t batch,
                             int64_t first_prompt = 0);

// Submits a request for each completion of each group, and collects the results.
class GroupSampler {
 public:
  // The groups come with their rows and prompts. The generator must have no other client.
  GroupSampler(Generator& generator, const std::shared_ptr<const Snapshot>& version,
               const GroupSampling& sampling, std::vector<TrajectoryGroup> groups);

  bool done() const { return !generator_.has_work(); }
  // Steps the generator, and returns whether that ran the model. Throws RunError if any logits are
  // not finite.
  bool step();
  SampledGroups take() { return std::move(sampled_); }

 private:
  Generator& generator_;
  int64_t generations_;
  StopStrings stop_strings_;
  std::vector<std::string> tails_;  // by request, for the stop strings
  SampledGroups sampled_;
  RequestId first_id_ = 0;  // the requests' ids are consecutive
  Activity activity_;
};

}  // namespace zerodrift
