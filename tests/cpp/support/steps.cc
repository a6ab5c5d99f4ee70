#include "support/steps.h"

#include <utility>

#include "support/folder.h"

namespace zerodrift::test {

Steps::Steps(Rig& rig, Rewarder reward, Dataset dataset)
    : rig_(rig),
      dataset_(std::move(dataset)),
      data_(dataset_.prompts, rig.options),
      reference_(rig.options.beta != 0 ? *rig.store.snapshot() : Snapshot()),
      stepper_({rig.store, rig.options, rig.limits, &reference_, never_},
               {[this](int64_t batch) { return data_.batch(batch); }, std::move(reward)},
               RunLength({{0, rig.options.max_steps}})) {}

std::string Steps::fingerprint() {
  const TempFolder folder;
  rig_.store.save(folder.path(), false);
  const Json counters = stepper_.write_state(folder.path());
  const std::vector<Group> probe = {{0, {3, 4}, {{{5, 6}}}}};
  return fmt::format("version {}, digest {}, weights {}, moments {}, log-prob {:a}, {}",
                     rig_.store.version(), rig_.store.digest().hex(),
                     file_digest(folder / "model.safetensors").hex(),
                     file_digest(folder / "optimizer.safetensors").hex(),
                     rig_.score(probe)[0][0][1].logprob, json_line(counters));
}

}  // namespace zerodrift::test
