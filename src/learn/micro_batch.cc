#include "learn/micro_batch.h"

#include <algorithm>

namespace zerodrift {
namespace {

Indices fed_tokens(const Completion& completion, bool feed_last) {
  const Indices all = completion.tokens;
  return feed_last || all.empty() ? all : all.first(all.size() - 1);
}

int32_t narrow(int64_t index) { return static_cast<int32_t>(index); }

}  // namespace

int64_t MicroBatch::rows_of(const Group& group, bool feed_last) {
  int64_t rows = std::ssize(group.prompt);
  for (const Completion& one : group.completions) rows += std::ssize(fed_tokens(one, feed_last));
  return rows;
}

MicroBatch::MicroBatch(std::span<const Group* const> groups, bool feed_last,
                       const WorkLimits& limits) {
  for (const Group* group : groups) add_group(*group, feed_last);
  ZD_CHECK(groups.size() <= 1 || size() <= limits.chunk_rows);
  cut_chunks(limits.chunk_rows);
  cut_head_chunks(limits.head_rows);

  std::vector<std::vector<int32_t>> by_row(size());
  for (size_t t = 0; t < predictors.size(); ++t) by_row[predictors[t]].push_back(narrow(t));
  predicted.offsets.push_back(0);
  for (int64_t row = 0; row < size(); ++row) {
    if (by_row[row].empty()) continue;
    predicted.targets.push_back(narrow(row));
    predicted.sources.insert(predicted.sources.end(), by_row[row].begin(), by_row[row].end());
    predicted.offsets.push_back(narrow(std::ssize(predicted.sources)));
  }
}

const std::vector<int32_t>& MicroBatch::add_page_table(Indices shared, int64_t length) {
  std::vector<int32_t>& table = page_tables_.emplace_back(shared.begin(), shared.end());
  while (std::ssize(table) * kPageSize < length) table.push_back(narrow(pages++));
  positions = std::max(positions, length);
  return table;
}

// Tiles are counted from the start of the prompt or completion, and pages from position 0.
void MicroBatch::add_rows(Indices more, int64_t position, const int32_t* table, int64_t sequences) {
  const int64_t count = std::ssize(more);
  const int64_t first_tile = std::ssize(tiles_);
  for (int64_t i = 0; i * kQueryTile < count; ++i) {
    const Range part = piece(i, kQueryTile, count);
    tiles_.push_back({part.shifted(size()), position + part.begin, table, std::ssize(group_rows),
                      position == 0, i > 0});
  }
  for (int64_t page = position / kPageSize; page * kPageSize < position + count; ++page) {
    const Range keys =
        piece(page, kPageSize, position + count).within({position, position + count});
    const int64_t offset = keys.begin - position;
    spans_.push_back(
        {keys, size() + offset, {first_tile + offset / kQueryTile, std::ssize(tiles_)}});
  }
  tokens.insert(tokens.end(), more.begin(), more.end());
  copies.resize(tokens.size(), narrow(sequences));
}

void MicroBatch::add_group(const Group& group, bool feed_last) {
  const int64_t first_row = size();
  const int64_t first_target = std::ssize(targets);
  const int64_t length = std::ssize(group.prompt);
  const int64_t full_pages = length / kPageSize;
  const Indices prompt_pages = add_page_table({}, length);
  const int64_t first_span = std::ssize(spans_);
  add_rows(group.prompt, 0, prompt_pages.data(), std::ssize(group.completions));
  const Range prompt_spans{first_span, std::ssize(spans_)};

  for (const Completion& completion : group.completions) {
    for (int64_t t = 0; t < std::ssize(completion.tokens); ++t) {
      targets.push_back(completion.tokens[t]);
      predictors.push_back(narrow((t == 0 ? first_row + length : size() + t) - 1));
    }
    const Indices fed = fed_tokens(completion, feed_last);
    if (fed.empty()) continue;
    const Indices table = add_page_table(prompt_pages.first(full_pages), length + std::ssize(fed));
    // The completion's first page begins with the keys of the prompt's last, unfilled one.
    for (int64_t position = full_pages * kPageSize; position < length; ++position) {
      copied_slots_.push_back(
          {narrow(first_row + position), table[full_pages], narrow(position % kPageSize)});
    }
    add_rows(fed, length, table.data(), 1);
  }
  for (int64_t i = prompt_spans.begin; i < prompt_spans.end; ++i) {
    spans_[i].tiles.end = std::ssize(tiles_);
  }
  group_rows.push_back({first_row, size()});
  group_targets.push_back({first_target, std::ssize(targets)});
}

void MicroBatch::cut_chunks(int64_t limit) {
  for (Range tiles{0, 0}; tiles.end < std::ssize(tiles_); tiles.begin = tiles.end) {
    const Tile& first = tiles_[tiles.begin];
    if (first.continues) ++(first.in_prompt ? splits_in_prompts : splits_in_completions);
    Chunk& chunk = chunks.emplace_back();
    const int64_t start = first.rows.begin;
    for (; tiles.end < std::ssize(tiles_); ++tiles.end) {
      const Tile& tile = tiles_[tiles.end];
      if (tile.rows.end - start > limit) break;
      chunk.rows.append(Indices(tokens).subspan(tile.rows.begin, tile.rows.size()), tile.position,
                        tile.pages);
      if (chunk.groups.empty() || chunk.groups.back() != tile.group) {
        chunk.groups.push_back(tile.group);
        chunk.runs.push_back(
            {tile.rows.shifted(-start), tile.rows.begin == group_rows[tile.group].begin});
      }
      chunk.runs.back().rows.end = tile.rows.end - start;
    }
    ZD_CHECK(!tiles.empty());
    chunk.range = {start, start + chunk.rows.size()};
    chunk.rows.first_key_row = start;
    for (const KvSlot& slot : copied_slots_) {
      if (start <= slot.row && slot.row < chunk.range.end) {
        chunk.rows.slots.push_back({narrow(slot.row - start), slot.page, slot.offset});
      }
    }
    for (const KeySpan& span : spans_) {
      const Range viewers = span.tiles.within(tiles).shifted(-tiles.begin);
      if (!viewers.empty()) chunk.rows.spans.push_back({span.positions, span.row, viewers});
    }
  }
}

// Groups go in order, and a group that does not fit goes last rows first. Cutting it at whole
// chains spares a carried buffer of the head's size.
void MicroBatch::cut_head_chunks(int64_t limit) {
  const int64_t step = limit >= kChainLength ? limit / kChainLength * kChainLength : limit;
  bool can_merge = false;
  for (const Range& group : group_targets) {
    if (group.empty()) continue;
    if (can_merge && group.end - head_chunks.back().range.begin <= limit) {
      HeadChunk& chunk = head_chunks.back();
      chunk.runs.push_back({group.shifted(-chunk.range.begin)});
      chunk.range.end = group.end;
      continue;
    }
    can_merge = group.size() <= limit;
    for (int64_t end = group.end; end > group.begin;) {
      const int64_t begin = can_merge ? group.begin : std::max(group.begin, end - step);
      head_chunks.push_back({{begin, end}, {{{0, end - begin}, begin == group.begin}}});
      end = begin;
    }
  }
}

}  // namespace zerodrift
