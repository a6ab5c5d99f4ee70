#include "plan/rank_layout.h"

#include <algorithm>
#include <numeric>

namespace zerodrift {
namespace {

// A dense model has no experts to split.
int64_t checked_parallel(const char* name, int64_t value, const char* role, int64_t ranks,
                         int64_t experts) {
  if (ranks % value != 0)
    fail("{} is {}, but must divide the {} {} rank(s)", name, value, ranks, role);
  if (experts > 0 && value > experts)
    fail("{} is {}, but the model has {} experts", name, value, experts);
  return experts > 0 ? value : 1;
}

}  // namespace

RankLayout::RankLayout(const Model& model, const Options& options, int64_t ranks)
    : parameters_(model.parameters()),
      learners_{0, ranks - options.sampler_ranks},
      samplers_{options.sampler_ranks > 0 ? learners_.end : 0, ranks},
      serving_(options.serve_port.has_value()) {
  if (learners_.empty()) {
    fail(
        "sampler_ranks is {}, which leaves none of the {} rank(s) to learn; start more with "
        "mpirun -n",
        options.sampler_ranks, ranks);
  }
  learner_parallel_ = checked_parallel("expert_parallel", options.expert_parallel, "learner",
                                       learners_.size(), model.spec().experts());
  sampler_parallel_ = checked_parallel("sampler_expert_parallel",
                                       options.sampler_expert_parallel.value_or(
                                           options.sampler_ranks > 0 ? 1 : options.expert_parallel),
                                       "sampler", samplers_.size(), model.spec().experts());
  choose_owners();
}

Range RankLayout::team(Range all, int64_t size, int64_t rank) {
  return Range{0, size}.shifted(all.begin + (rank - all.begin) / size * size);
}

bool RankLayout::holds_expert(Range team, int64_t rank, ParameterId id) const {
  const int64_t expert = parameters_[id].expert;
  const Range own = experts_of(rank - team.begin, team.size(), parameters_[id].experts);
  return expert < 0 || (own.begin <= expert && expert < own.end);
}

bool RankLayout::learns_with(int64_t rank, ParameterId id) const {
  return learns(rank) && holds_expert(learner_team(rank), rank, id);
}

bool RankLayout::samples_with(int64_t rank, ParameterId id) const {
  return samples(rank) && holds_expert(sampler_team(rank), rank, id);
}

bool RankLayout::keeps(int64_t rank, ParameterId id) const {
  return installs(rank, id) || (!parameters_[id].trained && learns_with(rank, id));
}

// Largest first, each to the least loaded of the learners that read it. Each layer starts its
// search at another rank, so that one stage's transfers are spread too.
void RankLayout::choose_owners() {
  std::vector<ParameterId> ids(parameters_.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::stable_sort(ids.begin(), ids.end(), [&](ParameterId a, ParameterId b) {
    return parameters_[a].size() > parameters_[b].size();
  });
  owners_.resize(ids.size());
  std::vector<int64_t> loads(learners_.size());
  for (const ParameterId id : ids) {
    int64_t best = -1;
    for (int64_t i = 0; i < learners_.size(); ++i) {
      const int64_t rank = (i + parameters_[id].layer + 1) % learners_.size();
      if (learns_with(rank, id) && (best < 0 || loads[rank] < loads[best])) best = rank;
    }
    owners_[id] = static_cast<int>(best);
    if (parameters_[id].trained) loads[best] += parameters_[id].size();
  }
}

}  // namespace zerodrift
