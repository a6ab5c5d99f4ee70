#pragma once

#include <deque>
#include <span>
#include <vector>

#include "policy/runtime.h"

namespace zerodrift {

// Rows that go through a layer together.
struct Chunk {
  Range range;  // of the micro-batch's rows
  TokenRows rows;
  std::vector<RowRun> runs;
  std::vector<int64_t> groups;  // whose each run is
};

// Completion tokens that go through the output head together.
struct HeadChunk {
  Range range;
  std::vector<RowRun> runs;
};

// Whole prompt groups packed into rows with no padding: for each, the prompt once and then every
// completion. Either all are in one chunk, or there is one group in several.
class MicroBatch {
 public:
  // A completion's last token predicts nothing, and gets a row only with `feed_last`.
  MicroBatch(std::span<const Group* const> groups, bool feed_last, const WorkLimits& limits);
  MicroBatch(const MicroBatch&) = delete;
  MicroBatch& operator=(const MicroBatch&) = delete;

  static int64_t rows_of(const Group& group, bool feed_last);

  int64_t size() const { return std::ssize(tokens); }
  // Appends chunks of no rows, to keep step with ranks that have more.
  void pad(int64_t count) { chunks.resize(count, {.range = {size(), size()}}); }

  // By row.
  std::vector<int32_t> tokens;
  std::vector<int32_t> copies;  // how many of its group's sequences contain the row

  // By completion token.
  std::vector<int32_t> targets;
  std::vector<int32_t> predictors;  // the row that predicts it

  // By group.
  std::vector<Range> group_rows;
  std::vector<Range> group_targets;

  std::vector<Chunk> chunks;
  std::vector<HeadChunk> head_chunks;  // in the order that gradients need
  RowLists predicted;                  // the inverse of `predictors`
  int64_t pages = 0;
  int64_t positions = 0;
  int64_t splits_in_prompts = 0;
  int64_t splits_in_completions = 0;

 private:
  struct Tile {
    Range rows;
    int64_t position = 0;
    const int32_t* pages = nullptr;
    int64_t group = 0;
    bool in_prompt = false;
    bool continues = false;  // the tile before it is of the same prompt or completion
  };

  void add_group(const Group& group, bool feed_last);
  const std::vector<int32_t>& add_page_table(Indices shared, int64_t length);
  void add_rows(Indices more, int64_t position, const int32_t* table, int64_t sequences);
  void cut_chunks(int64_t limit);
  void cut_head_chunks(int64_t limit);

  std::deque<std::vector<int32_t>> page_tables_;
  std::vector<Tile> tiles_;
  std::vector<KeySpan> spans_;
  std::vector<KvSlot> copied_slots_;
};

}  // namespace zerodrift
