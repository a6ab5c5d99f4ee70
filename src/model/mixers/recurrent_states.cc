#include "model/mixers/recurrent_states.h"

#include <algorithm>

namespace zerodrift {
namespace {

// Each sequence's tiles, as one.
std::vector<TokenRows::Tile> merged_tiles(const TokenRows& rows) {
  std::vector<TokenRows::Tile> merged;
  for (const TokenRows::Tile& tile : rows.tiles) {
    if (merged.empty() || merged.back().sequence != tile.sequence) merged.push_back(tile);
    merged.back().positions.end = tile.positions.end;
    merged.back().rows.end = tile.rows.end;
  }
  return merged;
}

}  // namespace

StateLayout::StateLayout(const std::vector<int64_t>& part_sizes) {
  for (const int64_t size : part_sizes) {
    parts_.push_back({size_, size_ + size});
    size_ = round_up(size_ + size, Arena::kAlignment / size_of(DType::kFloat32));
  }
}

StatePool::StatePool(Device& device, const StateLayout& layout, int64_t sequences)
    : device_(device), layout_(layout), states_(device.empty(sequences, layout.size())) {}

void StatePool::fork(int32_t parent, int32_t child) {
  device_.copy(state_of(parent), state_of(child));
}

bool StatePool::reserve(int32_t sequence, Range positions) {
  if (positions.begin == 0) device_.clear(state_of(sequence));
  return true;
}

ScanRows StatePool::locate(const TokenRows& rows, size_t part) {
  ScanRows scans;
  auto& wave = scans.waves.emplace_back();
  for (const TokenRows::Tile& tile : merged_tiles(rows)) {
    const Tensor state = layout_.part(state_of(tile.sequence), part);
    wave.push_back({{tile.rows, state, state}});
  }
  return scans;
}

BatchStates::BatchStates(Device& device, const StateLayout& layout,
                         std::span<const BatchSequence> sequences)
    : device_(device),
      layout_(layout),
      sequences_(sequences),
      zeros_(device.zeros(1, layout.size())) {}

TrainingBytes BatchStates::bytes(const StateLayout& layout, const BatchShape& shape) {
  // A chunk ends only when the next tile does not fit, and within a sequence only on a whole tile.
  const int64_t cuts = shape.rows <= shape.chunk_rows
                           ? 0
                           : shape.rows / std::max(kQueryTile, shape.chunk_rows - kQueryTile + 1);
  // Going back, each of a chunk's sequences has a gradient, and so have a cut and an earlier
  // prompt.
  const int64_t at_once = std::min(shape.groups * (1 + shape.completions), shape.chunk_rows);
  return {.state = (1 + shape.groups + cuts) * layout.bytes(),
          .gradient = (at_once + 2) * layout.bytes()};
}

const BatchStates::Kept& BatchStates::kept(int32_t sequence, int64_t length) {
  Kept& kept = kept_[{sequence, length}];
  if (!kept.state) {
    kept.state = device_.empty_like(zeros_);
    kept.gradients.resize(layout_.parts());
    for (GradientSlot& slot : kept.gradients) slot = std::make_shared<Tensor>();
  }
  return kept;
}

// Prompts are the first wave, and completions the second.
ScanRows BatchStates::locate(const TokenRows& rows, size_t part) {
  ScanRows scans;
  scans.waves.resize(2);
  for (const auto& [index, positions, own_rows] : merged_tiles(rows)) {
    const auto [all_rows, parent] = sequences_[index];
    const int64_t first = parent < 0 ? 0 : sequences_[parent].rows.size();
    ScanRows::Entry entry{{own_rows, layout_.part(zeros_, part)}};
    if (positions.begin > 0) {
      const Kept& before = kept(positions.begin == first ? parent : index, positions.begin);
      entry.scan.before = layout_.part(before.state, part);
      entry.dbefore = before.gradients[part];
    }
    const bool has_completions =
        index + 1 < std::ssize(sequences_) && sequences_[index + 1].parent == index;
    if (has_completions || positions.end < first + all_rows.size()) {
      const Kept& after = kept(index, positions.end);
      entry.scan.after = layout_.part(after.state, part);
      entry.dafter = after.gradients[part];
    }
    scans.waves[parent < 0 ? 0 : 1].push_back(std::move(entry));
  }
  return scans;
}

}  // namespace zerodrift
