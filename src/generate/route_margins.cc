#include "generate/route_margins.h"

#include <limits>

#include "generate/sequence_state.h"

namespace zerodrift {

std::vector<float> route_margins(const Runtime& runtime, const GeneratorLimits& limits,
                                 Indices tokens) {
  const Model& model = runtime.model;
  std::vector<float> margins(tokens.size(), std::numeric_limits<float>::infinity());
  if (model.spec().experts() == 0) return margins;
  const RopeTables rope = model.rope_tables(runtime.device, limits.positions);
  ModelCache cache(runtime.device, model, runtime.snapshot.precision, limits);
  SequenceState state(cache, nullptr);
  for (int64_t i = 0; i * limits.rows < std::ssize(tokens); ++i) {
    const Range chunk = piece(i, limits.rows, std::ssize(tokens));
    const bool reserved = state.reserve(chunk.size());
    ZD_CHECK(reserved);
    TokenRows rows;
    rows.append(state.slot(), state.length(), tokens.subspan(chunk.begin, chunk.size()));
    const FeedForwardContext watched{.route_margins =
                                         std::span(margins).subspan(chunk.begin, chunk.size())};
    const Pass pass = runtime.pass(chunk.size());
    Var h = model.enter(pass, pass.track(embed(pass, model.embedding(), rows.tokens)));
    for (int64_t l = 0; l < model.layers(); ++l) {
      h = model.block(l).forward(pass, h, {{rows, cache.layer(l), rope}, watched});
    }
    state.advance(chunk.size());
  }
  return margins;
}

}  // namespace zerodrift
