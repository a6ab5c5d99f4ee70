#include "ranks/publication.h"

#include <vector>

namespace zerodrift {

int64_t verify_claims(std::span<const Claims> claims, const RankLayout& layout,
                      const Parameters& parameters, const Master& master) {
  int64_t slices = 0;
  const Range samplers = layout.samplers();
  for (int64_t first = samplers.begin; first < samplers.end; first += layout.sampler_parallel()) {
    const Range replica = layout.sampler_team(first);
    std::vector<int64_t> counts(parameters.size());
    for (int64_t rank = replica.begin; rank < replica.end; ++rank) {
      for (const auto& [id, digest] : claims[rank]) {
        if (digest != master.digest_of(id)) {
          fail<RunError>("rank {} installed {} with the digest {}, but the learner has {}", rank,
                         parameters[id].name, digest.hex(), master.digest_of(id).hex());
        }
        ++counts[id];
      }
    }
    slices = 0;
    for (size_t id = 0; id < parameters.size(); ++id) {
      const bool slice = parameters[id].expert >= 0;
      if (counts[id] != (slice ? 1 : replica.size())) {
        fail<RunError>("ranks {} to {} claim {} {} times, not {}", replica.begin, replica.end - 1,
                       parameters[id].name, counts[id], slice ? 1 : replica.size());
      }
      slices += slice ? 1 : 0;
    }
  }
  return slices;
}

}  // namespace zerodrift
