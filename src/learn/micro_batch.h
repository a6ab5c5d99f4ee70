#pragma once

#include <span>
#include <vector>

#include "policy/runtime.h"
#include "sequence/trajectory.h"

namespace zerodrift {

// The indices in the update of groups whose gradients are summed as one partial.
using Pack = std::vector<int32_t>;

// Which packs of an update go through the model together, and how.
struct MicroBatchPlan {
  std::vector<Pack> packs;  // there may be none
  bool backward = false;
  // A trajectory's last token predicts nothing, and gets a row only with this.
  bool runs_last_token = false;
  double balance_weight = 0;  // of each pack's balance loss
  int64_t least_chunks = 1;   // chunks of no rows make up the number
};

// Rows that go through a layer together.
struct Chunk {
  Range range;  // of the micro-batch's rows
  TokenRows rows;
  std::vector<RowRun> runs;
};

// Targets that go through the output head together.
struct HeadChunk {
  Range range;
  std::vector<RowRun> runs;
};

// Where a target stands in the update.
struct TargetPlace {
  int32_t group = 0;
  int32_t trajectory = 0;
  int32_t token = 0;
};

// Whole packs laid out in rows with no padding: for each of their groups, the prompt once and then
// every trajectory. Either all are in one chunk, or there is one pack in several.
class MicroBatch {
 public:
  // `all` are the update's groups.
  MicroBatch(std::span<const TrajectoryGroup> all, const MicroBatchPlan& plan,
             const WorkLimits& limits);

  static int64_t rows_of(const TrajectoryGroup& group, bool runs_last_token);

  int64_t size() const { return std::ssize(tokens); }

  // By row.
  std::vector<int32_t> tokens;
  std::vector<int32_t> copies;  // how many of its group's sequences contain the row

  // By target.
  std::vector<int32_t> targets;
  std::vector<int32_t> predictors;  // the row that predicts it
  std::vector<TargetPlace> places;

  // A run for each pack.
  std::vector<RowRun> pack_rows;
  std::vector<RowRun> pack_targets;

  std::vector<BatchSequence> sequences;
  std::vector<Chunk> chunks;
  std::vector<HeadChunk> head_chunks;  // in the order that gradients need
  RowLists predicted;                  // the inverse of `predictors`
  int64_t positions = 0;               // of the longest sequence
  int64_t splits_in_prompts = 0;
  int64_t splits_in_completions = 0;

 private:
  void add_group(const TrajectoryGroup& group, int32_t index, bool runs_last_token);
  void add_sequence(Indices more, int32_t parent, int64_t copy_count);
  void cut_chunks(int64_t limit);
  void cut_head_chunks(int64_t limit);
  void invert_predictors();
};

}  // namespace zerodrift
