#include "learn/micro_batch.h"

#include <algorithm>

namespace zerodrift {
namespace {

// Of the rows that follow the group's prompt.
int64_t own_rows(const Trajectory& trajectory, bool runs_last_token) {
  const int64_t unused = runs_last_token || trajectory.tokens.empty() ? 0 : 1;
  return std::ssize(trajectory.own_prompt) + trajectory.size() - unused;
}

int32_t as_index(int64_t index) { return static_cast<int32_t>(index); }

}  // namespace

int64_t MicroBatch::rows_of(const TrajectoryGroup& group, bool runs_last_token) {
  int64_t rows = std::ssize(group.prompt);
  for (const Trajectory& one : group.trajectories) rows += own_rows(one, runs_last_token);
  return rows;
}

MicroBatch::MicroBatch(std::span<const TrajectoryGroup> all, const MicroBatchPlan& plan,
                       const WorkLimits& limits) {
  for (const Pack& pack : plan.packs) {
    const int64_t first_row = size();
    const int64_t first_target = std::ssize(targets);
    for (const int32_t index : pack) add_group(all[index], index, plan.runs_last_token);
    pack_rows.push_back({.rows = {first_row, size()}, .pack = pack.front()});
    pack_targets.push_back({.rows = {first_target, std::ssize(targets)}, .pack = pack.front()});
  }
  ZD_CHECK(plan.packs.size() <= 1 || size() <= limits.chunk_rows);
  cut_chunks(limits.chunk_rows);
  chunks.resize(std::max(std::ssize(chunks), plan.least_chunks), {.range = {size(), size()}});
  cut_head_chunks(limits.head_rows);
  invert_predictors();
}

void MicroBatch::add_sequence(Indices more, int32_t parent, int64_t copy_count) {
  sequences.push_back({{size(), size() + std::ssize(more)}, parent});
  tokens.insert(tokens.end(), more.begin(), more.end());
  copies.resize(tokens.size(), as_index(copy_count));
}

void MicroBatch::add_group(const TrajectoryGroup& group, int32_t index, bool runs_last_token) {
  const int32_t prompt = as_index(std::ssize(sequences));
  add_sequence(group.prompt, -1, std::ssize(group.trajectories));
  const int64_t prompt_end = size();
  positions = std::max(positions, std::ssize(group.prompt));

  for (int32_t c = 0; c < std::ssize(group.trajectories); ++c) {
    const Trajectory& trajectory = group.trajectories[c];
    const int64_t first = std::ssize(trajectory.own_prompt);
    for (const int64_t t : trajectory.targets()) {
      targets.push_back(trajectory.tokens[t]);
      predictors.push_back(as_index((first + t == 0 ? prompt_end : size() + first + t) - 1));
      places.push_back({index, c, as_index(t)});
    }
    Tokens run = trajectory.own_prompt;
    run.insert(run.end(), trajectory.tokens.begin(), trajectory.tokens.end());
    run.resize(own_rows(trajectory, runs_last_token));
    if (run.empty()) continue;
    add_sequence(run, prompt, 1);
    positions = std::max(positions, std::ssize(group.prompt) + std::ssize(run));
  }
}

// Chunks end between tiles, and tiles are counted from the start of a prompt or trajectory.
void MicroBatch::cut_chunks(int64_t limit) {
  auto pack = pack_rows.begin();
  for (int32_t index = 0; index < std::ssize(sequences); ++index) {
    const auto [rows, parent] = sequences[index];
    const int64_t first_position = parent < 0 ? 0 : sequences[parent].rows.size();
    if (rows.begin == pack->rows.end) ++pack;
    for (int64_t i = 0; i * kQueryTile < rows.size(); ++i) {
      const Range part = piece(i, kQueryTile, rows.size());
      const Range tile = part.shifted(rows.begin);
      if (chunks.empty() || tile.end - chunks.back().range.begin > limit) {
        if (i > 0) ++(parent < 0 ? splits_in_prompts : splits_in_completions);
        chunks.push_back({.range = tile});
      }
      Chunk& chunk = chunks.back();
      chunk.range.end = tile.end;
      chunk.rows.append(index, first_position + part.begin,
                        Indices(tokens).subspan(tile.begin, tile.size()));
      if (chunk.runs.empty() || chunk.runs.back().pack != pack->pack) {
        chunk.runs.push_back(
            {tile.shifted(-chunk.range.begin), tile.begin == pack->rows.begin, pack->pack});
      }
      chunk.runs.back().rows.end = chunk.range.size();
    }
  }
}

// Packs go in order, and a pack that does not fit goes last rows first. Cutting it at whole
// chains spares a carried buffer of the head's size.
void MicroBatch::cut_head_chunks(int64_t limit) {
  const int64_t step = limit >= kChainLength ? limit / kChainLength * kChainLength : limit;
  bool can_merge = false;
  for (const RowRun& run : pack_targets) {
    const Range pack = run.rows;
    if (pack.empty()) continue;
    if (can_merge && pack.end - head_chunks.back().range.begin <= limit) {
      HeadChunk& chunk = head_chunks.back();
      chunk.runs.push_back({pack.shifted(-chunk.range.begin), true, run.pack});
      chunk.range.end = pack.end;
      continue;
    }
    can_merge = pack.size() <= limit;
    for (int64_t end = pack.end; end > pack.begin;) {
      const int64_t begin = can_merge ? pack.begin : std::max(pack.begin, end - step);
      head_chunks.push_back({{begin, end}, {{{0, end - begin}, begin == pack.begin, run.pack}}});
      end = begin;
    }
  }
}

void MicroBatch::invert_predictors() {
  std::vector<std::vector<int32_t>> by_row(size());
  for (int32_t t = 0; t < std::ssize(predictors); ++t) by_row[predictors[t]].push_back(t);
  predicted.offsets.push_back(0);
  for (int32_t row = 0; row < size(); ++row) {
    if (by_row[row].empty()) continue;
    predicted.targets.push_back(row);
    predicted.sources.insert(predicted.sources.end(), by_row[row].begin(), by_row[row].end());
    predicted.offsets.push_back(as_index(std::ssize(predicted.sources)));
  }
}

}  // namespace zerodrift
