#include "model/mixers/mixer.h"

#include <algorithm>

#include "model/mixers/attention.h"
#include "model/mixers/gated_delta_net.h"
#include "model/mixers/latent_attention.h"

namespace zerodrift {

void TokenRows::append(int32_t sequence, int64_t position, Indices more) {
  for (int64_t i = 0; i * kQueryTile < std::ssize(more); ++i) {
    const Range tile = piece(i, kQueryTile, std::ssize(more));
    tiles.push_back({sequence, tile.shifted(position), tile.shifted(size())});
  }
  for (const int32_t token : more) {
    positions.push_back(static_cast<int32_t>(position++));
    tokens.push_back(token);
  }
}

// A shorter prompt that all but fills its last page can leave each sequence one page more.
int64_t most_pages(int64_t longest, int64_t more, int64_t prompts, int64_t sequences) {
  const auto pages = [&](int64_t length) {
    const int64_t own = more == 0 ? 0 : ceil_div(length % kPageSize + more, kPageSize);
    return prompts * ceil_div(length, kPageSize) + sequences * own;
  };
  return std::max(pages(longest),
                  longest < kPageSize ? 0 : pages(longest - longest % kPageSize - 1));
}

std::unique_ptr<const Mixer> make_mixer(const Scope& layer, const ModelSpec& model,
                                        const MixerSpec& spec) {
  if (const auto* recurrent = std::get_if<GatedDeltaNetSpec>(&spec)) {
    return std::make_unique<GatedDeltaNet>(layer.in("linear_attn"), model, *recurrent);
  }
  if (const auto* latent = std::get_if<LatentAttentionSpec>(&spec)) {
    return std::make_unique<LatentAttention>(layer.in("self_attn"), model, *latent);
  }
  return std::make_unique<SelfAttention>(layer.in("self_attn"), model,
                                         std::get<AttentionSpec>(spec));
}

}  // namespace zerodrift
