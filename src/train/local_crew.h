#pragma once

#include "learn/adamw.h"
#include "rollout/crew.h"

namespace zerodrift {

// What stays the same from a run's start to its end.
struct RunSetup {
  PolicyStore& policy;
  const Options& options;
  WorkLimits limits;
  const Snapshot* reference = nullptr;  // needed if beta is not 0
  const StopFlag& stop;
  Crew* crew = nullptr;  // of many ranks; without it, this process does the work
};

class LocalCrew : public Crew {
 public:
  explicit LocalCrew(const RunSetup& setup);

  std::future<Sampled> sample(std::vector<Group> prompts, int64_t batch,
                              std::optional<int64_t> gated) override;
  std::vector<GroupScores> score_reference(const Filter& filter,
                                           std::span<const Group> groups) override;
  Lesson learn(std::span<const Example> examples) override;
  Digest commit(const Commit& commit, Metrics& metrics) override;
  void write_moments(const Path& folder) override;
  void restore(const Path& folder, int64_t version, const std::string& digest) override;

 private:
  Runtime runtime(const Snapshot& snapshot) const;

  RunSetup setup_;
  Gradients gradients_;
  bool gradients_clear_ = true;
  AdamW optimizer_;
};

}  // namespace zerodrift
