#include "kernels/cpu/attention_tasks.h"

#include <gmock/gmock.h>

#include "learn/micro_batch.h"
#include "model/mixers/batch_kv.h"
#include "support/dice.h"

namespace zerodrift::test {
namespace {

TEST(AttentionTasks, EveryGradientHasOneWriterHoweverAGroupIsSplit) {
  int64_t shared = 0;
  for (int64_t seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    TrajectoryGroup group{0, Tokens(dice.between(1, 200))};
    for (int64_t left = dice.between(1, 4); left > 0; --left) {
      group.trajectories.push_back({Tokens(dice.between(1, 200))});
    }
    const MicroBatch batch({&group, 1}, {.packs = {{0}}, .runs_last_token = true},
                           {.chunk_rows = dice.pick({32, 160, 1024})});
    const BatchKv pages(batch.sequences);
    for (const Chunk& chunk : batch.chunks) {
      const PagedRows rows = pages.locate(chunk.rows);
      std::vector<int> span_writers(rows.spans.size());
      std::vector<int> tile_writers(rows.tiles.size());
      for (const AttentionTask& task :
           attention_tasks(rows.spans, std::ssize(rows.tiles), dice.between(0, 3))) {
        for (const KeySpan& span : task.spans) {
          ++span_writers[&span - rows.spans.data()];
          EXPECT_EQ(span.tiles.within(task.tiles), span.tiles);
        }
        for (int64_t t = task.tiles.begin; task.queries && t < task.tiles.end; ++t)
          ++tile_writers[t];
        EXPECT_TRUE(task.queries || task.spans.size() == 1);
        shared += task.queries && !task.spans.empty() ? 1 : 0;
      }
      EXPECT_THAT(span_writers, testing::Each(1));
      EXPECT_THAT(tile_writers, testing::Each(1));
    }
  }
  EXPECT_GT(shared, 100);
}

}  // namespace
}  // namespace zerodrift::test
