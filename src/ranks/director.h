#pragma once

#include "ranks/chain_of_command.h"
#include "rollout/crew.h"
#include "sample/sampler.h"

namespace zerodrift {

// The crew of a job with many ranks, as rank 0 sees it: each piece of work becomes orders. Its
// methods are for rank 0, inside ChainOfCommand::together.
class Director : public Crew {
 public:
  Director(ChainOfCommand& command, const RankLayout& layout, PolicyStore& policy,
           const Options& options)
      : command_(command), layout_(layout), policy_(policy), options_(options) {}

  // Learns the whole model's digest, checking that all ranks have loaded the same weights, and lets
  // the master on this rank read what other ranks own.
  void take_stock();
  void begin_run(std::function<void(const std::string&)> on_notice);
  // Throws RunError after a failed publication, when the master weights belong to no version.
  void check_published() const;

  Rollout generate(const Options& options, std::span<const Group> prompts, Stream stream);
  std::vector<GroupScores> score(const Filter& filter, std::span<const Group> groups,
                                 bool reference);

  std::future<Sampled> sample(std::vector<Group> prompts, int64_t batch,
                              std::optional<int64_t> gated) override;
  std::vector<GroupScores> score_reference(const Filter& filter,
                                           std::span<const Group> groups) override;
  Lesson learn(std::span<const Example> examples) override;
  Digest commit(const Commit& commit, Metrics& metrics) override;
  void check_reach(const Path& folder) override;
  void write_moments(const Path& folder) override;
  void restore(const Path& folder, int64_t version, const std::string& digest) override;

 private:
  Range everyone() const { return {0, layout_.size()}; }
  std::function<Rollout()> start_sampling(const std::string& options,
                                          std::span<const Group> prompts, Stream stream);
  double norm(const std::vector<Bytes>& answers, const char* what) const;
  Digest adopt(const std::vector<Bytes>& answers);
  int64_t publish(int64_t version, Digest digest);

  ChainOfCommand& command_;
  const RankLayout& layout_;
  PolicyStore& policy_;
  const Options& options_;
  std::function<void(const std::string&)> on_notice_;
  bool published_ = true;  // the samplers have the learners' weights
};

}  // namespace zerodrift
