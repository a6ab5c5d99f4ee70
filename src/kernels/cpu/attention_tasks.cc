#include "kernels/cpu/attention_tasks.h"

#include <algorithm>

namespace zerodrift {
namespace {

// Runs of spans that follow each other, and whose viewers end together.
std::vector<AttentionTask> whole_sequences(std::span<const KeySpan> spans) {
  std::vector<AttentionTask> sequences;
  for (const KeySpan& span : spans) {
    if (AttentionTask* last = sequences.empty() ? nullptr : &sequences.back();
        last != nullptr && last->spans.back().positions.end == span.positions.begin &&
        last->tiles.end == span.tiles.end && last->tiles.begin <= span.tiles.begin) {
      last->spans = {last->spans.data(), last->spans.size() + 1};
    } else {
      sequences.push_back({{&span, 1}, span.tiles});
    }
  }
  return sequences;
}

}  // namespace

std::vector<AttentionTask> attention_tasks(std::span<const KeySpan> spans, int64_t tiles,
                                           int64_t least_sequences) {
  // A completion takes its own tiles. Its prompt, which they also see, then finds them taken.
  std::vector<AttentionTask> sequences = whole_sequences(spans);
  std::vector<char> taken(tiles);
  for (int64_t i = std::ssize(sequences) - 1; i >= 0; --i) {
    AttentionTask& sequence = sequences[i];
    const auto own = std::span(taken).subspan(sequence.tiles.begin, sequence.tiles.size());
    sequence.queries = std::ranges::count(own, 1) == 0;
    if (sequence.queries) std::ranges::fill(own, 1);
  }
  const bool whole =
      std::ranges::count(sequences, true, &AttentionTask::queries) >= least_sequences;

  // The longest tasks come first.
  std::vector<AttentionTask> tasks;
  for (const AttentionTask& sequence : sequences) {
    if (whole && sequence.queries) {
      tasks.push_back(sequence);
      continue;
    }
    for (const KeySpan& span : sequence.spans) tasks.push_back({{&span, 1}, span.tiles});
  }
  for (int64_t tile = 0; tile < tiles; ++tile) {
    if (!whole || taken[tile] == 0) tasks.push_back({{}, {tile, tile + 1}, true});
  }
  return tasks;
}

}  // namespace zerodrift
