#include "support/steps.h"

#include <utility>

#include "sources/rollouts/rollout_source.h"
#include "support/folder.h"

namespace zerodrift::test {

Steps::Steps(Rig& rig, Rewarder reward, Dataset dataset)
    : rig_(rig),
      dataset_(std::move(dataset)),
      callbacks_{std::move(reward)},
      data_(make_training_data(dataset_, rig.options, rig.model)),
      source_(data_->make_source(rig.executor, callbacks_, rig.options.max_steps, never_)),
      loop_(rig.executor, *source_, rig.options, RunLength({{0, rig.options.max_steps}})) {
  rig.executor.begin_run(true);
}

Rollout Steps::rollout() const {
  return to_rollout(dynamic_cast<const RolloutSource&>(*source_).current().batch->rollout);
}

std::string Steps::fingerprint() {
  const TempFolder folder;
  save_policy(rig_.store, folder.path(), false);
  const Json counters = loop_.write_state(folder.path());
  const std::vector<Group> probe = {{0, {3, 4}, {{{5, 6}}}}};
  return fmt::format("version {}, digest {}, weights {}, moments {}, log-prob {:a}, {}",
                     rig_.store.version(), rig_.store.digest().hex(),
                     file_digest(folder / "model.safetensors").hex(),
                     file_digest(folder / "optimizer.safetensors").hex(),
                     rig_.score(probe)[0][0][1].logprob, json_line(counters));
}

}  // namespace zerodrift::test
