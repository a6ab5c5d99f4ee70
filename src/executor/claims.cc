#include "executor/claims.h"

#include <map>
#include <vector>

namespace zerodrift {

int64_t verify_claims(std::span<const Claims> claims, const RankLayout& layout,
                      const Parameters& parameters, const MasterWeights& master,
                      const Claims& sent_narrow) {
  std::map<ParameterId, Digest> narrow;
  for (const auto& [id, digest] : sent_narrow) narrow[id] = digest;
  int64_t slices = 0;
  for (int64_t rank = 0; rank < layout.size(); ++rank) {
    if (!layout.samples(rank) && !layout.serves(rank)) continue;
    std::vector<int64_t> counts(parameters.size());
    for (const auto& [id, digest] : claims[rank]) {
      ++counts.at(id);
      const bool narrowed = narrow.contains(id) && layout.owner(id) != rank;
      const Digest expected = narrowed ? narrow.at(id) : master.digest_of(id);
      if (digest != expected) {
        fail<RunError>("rank {} installed {} with the digest {}, but the learner has {}", rank,
                       parameters[id].name, digest.hex(), expected.hex());
      }
      slices += parameters[id].expert >= 0 && layout.samples_with(rank, id) ? 1 : 0;
    }
    for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
      const int64_t due = layout.installs(rank, id) ? 1 : 0;
      if (counts[id] != due) {
        fail<RunError>("rank {} claims {} {} time(s), not {}", rank, parameters[id].name,
                       counts[id], due);
      }
    }
  }
  return slices / (layout.samplers().size() / layout.sampler_parallel());
}

}  // namespace zerodrift
