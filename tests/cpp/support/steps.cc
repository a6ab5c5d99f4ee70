#include "support/steps.h"

#include <utility>

#include "support/folder.h"

namespace zerodrift::test {

Steps::Steps(Rig& rig, Rewarder reward, Dataset dataset)
    : rig_(rig),
      dataset_(std::move(dataset)),
      data_(dataset_.prompts, rig.options, rig.model.spec()),
      source_(rig.executor, rig.options, data_.task({std::move(reward)}), rig.options.max_steps,
              never_),
      loop_(rig.executor, source_, rig.options, RunLength({{0, rig.options.max_steps}})) {
  rig.executor.begin_run(true);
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
