#include "train/local_crew.h"

#include <utility>

#include "sample/sampler.h"

namespace zerodrift {

LocalCrew::LocalCrew(const RunSetup& setup)
    : setup_(setup),
      gradients_(setup.policy.device(), setup.policy.model().parameters(),
                 setup.policy.model().tied_embedding()),
      optimizer_(setup.policy.device(), setup.policy.model().parameters(), setup.options) {}

Runtime LocalCrew::runtime(const Snapshot& snapshot) const {
  return {setup_.policy.device(), setup_.policy.model(), snapshot, setup_.limits, &setup_.stop};
}

std::future<Sampled> LocalCrew::sample(std::vector<Group> prompts, int64_t batch,
                                       std::optional<int64_t> gated) {
  const auto snapshot = setup_.policy.snapshot();
  Sampled sampled{
      zerodrift::sample(runtime(*snapshot), setup_.options, std::move(prompts), {batch})};
  if (gated) {
    const auto group = std::span<const Group>(sampled.rollout.groups).subspan(*gated, 1);
    const Filter filter = token_filter(setup_.options, setup_.policy.model().spec());
    sampled.drift =
        check_logprobs(group, score(runtime(*snapshot), filter, group), snapshot->version);
  }
  std::promise<Sampled> done;
  done.set_value(std::move(sampled));
  return done.get_future();
}

std::vector<GroupScores> LocalCrew::score_reference(const Filter& filter,
                                                    std::span<const Group> groups) {
  return score(runtime(*setup_.reference), filter, groups);
}

Lesson LocalCrew::learn(std::span<const Example> examples) {
  if (!std::exchange(gradients_clear_, false)) gradients_.clear();
  const auto snapshot = setup_.policy.snapshot();
  return zerodrift::learn(runtime(*snapshot), setup_.options, examples, gradients_);
}

Digest LocalCrew::commit(const Commit& commit, Metrics& metrics) {
  const Digest digest =
      setup_.policy.apply_weight_update(commit.version, [&](const Master& master) {
        commit.last_check();
        AdamW::Proposal proposal =
            optimizer_.propose(master, gradients_, commit.learning_rate, commit.step);
        metrics.set("grad_norm", proposal.gradient_norm);
        metrics.set("update_l2", proposal.update_norm);
        return std::move(proposal.update);
      });
  gradients_clear_ = true;
  return digest;
}

void LocalCrew::write_moments(const Path& folder) { optimizer_.write(folder); }

void LocalCrew::restore(const Path& folder, int64_t version, const std::string& digest) {
  optimizer_.read(folder);
  setup_.policy.restore(folder, version, digest);
}

}  // namespace zerodrift
