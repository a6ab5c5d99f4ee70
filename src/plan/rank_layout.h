#pragma once

#include <cstdint>
#include <vector>

#include "model/model.h"
#include "zerodrift/options.h"

namespace zerodrift {

// Who does what among a job's ranks. The learners come first. Without separate samplers, every
// learner samples too. Every rank works the same layout out for itself.
class RankLayout {
 public:
  // Throws InputError if the options do not fit this many ranks.
  RankLayout(const Model& model, const Options& options, int64_t ranks);
  // One process.
  explicit RankLayout(const Model& model) : RankLayout(model, {}, 1) {}

  int64_t size() const { return samplers_.end; }
  Range learners() const { return learners_; }
  Range samplers() const { return samplers_; }
  bool learns(int64_t rank) const { return rank < learners_.end; }
  bool samples(int64_t rank) const { return rank >= samplers_.begin; }
  // Whether it answers requests, and so has the whole of every version.
  bool serves(int64_t rank) const { return serving_ && rank == 0; }
  int64_t learner_parallel() const { return learner_parallel_; }
  int64_t sampler_parallel() const { return sampler_parallel_; }

  // The ranks that hold one whole set of experts between them, `rank` among them.
  Range learner_team(int64_t rank) const { return team(learners_, learner_parallel_, rank); }
  Range sampler_team(int64_t rank) const { return team(samplers_, sampler_parallel_, rank); }
  // The experts of the rank at `position` in a team of `size`.
  static Range experts_of(int64_t position, int64_t size, int64_t experts) {
    return {position * experts / size, (position + 1) * experts / size};
  }

  // The learner that keeps the parameter's master weights, gradient and moments.
  int owner(ParameterId id) const { return owners_[id]; }
  // Whether the rank reads the parameter when it learns, and when it samples.
  bool learns_with(int64_t rank, ParameterId id) const;
  bool samples_with(int64_t rank, ParameterId id) const;
  // Whether the rank must account for it in each version that is published.
  bool installs(int64_t rank, ParameterId id) const {
    return serves(rank) || samples_with(rank, id);
  }
  // Whether its owner is the only learner that reads it.
  bool has_one_learner(ParameterId id) const {
    return learners_.size() == (parameters_[id].expert >= 0 ? learner_parallel_ : 1);
  }
  // Whether the rank has it in memory all the time. The rest is gathered while in use.
  bool keeps(int64_t rank, ParameterId id) const;
  // Whether the rank gathers it for a pass under the live version, or under the KL reference.
  bool gathers(int64_t rank, ParameterId id, bool reference) const {
    return parameters_[id].trained && learns_with(rank, id) &&
           !(reference ? has_one_learner(id) : keeps(rank, id));
  }

 private:
  static Range team(Range all, int64_t size, int64_t rank);
  bool holds_expert(Range team, int64_t rank, ParameterId id) const;
  void choose_owners();

  const Parameters& parameters_;
  Range learners_;
  Range samplers_;
  bool serving_;
  int64_t learner_parallel_;
  int64_t sampler_parallel_;
  std::vector<int> owners_;
};

// In one round of a team's exchange, a rank's experts take the rows of this many chunks. Even
// routing brings them one chunk's.
inline constexpr int64_t kChunksPerExpertRound = 2;

// Tensors travel in batches of about this size, or one at a time if they are larger.
inline constexpr int64_t kTransferBytes = int64_t{32} << 20;

// What a travelling tensor counts for. A narrow one is widened on arrival, so it is held twice.
constexpr int64_t transfer_bytes(int64_t elements, DType dtype) {
  return elements * (size_of(DType::kFloat32) + (dtype == DType::kFloat32 ? 0 : size_of(dtype)));
}

}  // namespace zerodrift
