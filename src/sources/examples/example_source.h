#pragma once

#include <functional>

#include "io/indexed_log.h"
#include "sources/batch_source.h"

namespace zerodrift {

inline constexpr const char* kExamplesLog = "examples.jsonl";

// An example, which must have a label, as the learner reads it. What comes before the first label
// is the prompt. The rest is one trajectory, in which all but the labels count as fed.
TrajectoryGroup to_group(const Example& example, int64_t row);

// Batches of given examples. It logs each one that it hands out, so that verify needs no dataset.
class ExampleSource : public BatchSource {
 public:
  using Examples = std::function<std::vector<TrajectoryGroup>(int64_t step)>;

  explicit ExampleSource(Examples examples) : examples_(std::move(examples)) {}

  TrainingBatch next(int64_t step) override;
  BatchReport finish(BackwardResult& result) override;
  void write_log(const Path& run_folder, int64_t step) const override;
  void save(const Path& checkpoint, int64_t steps, Json& counters) override;
  void load(const Path& checkpoint, const Json& counters) override;

 private:
  Examples examples_;
  std::vector<TrajectoryGroup> current_;
  int64_t tokens_seen_ = 0;
};

class ExampleLogReader {
 public:
  explicit ExampleLogReader(const Path& run_folder) : log_(run_folder / kExamplesLog, "step") {}

  // Those of the update that followed `step` others; none if the run did not reach it.
  std::vector<TrajectoryGroup> batch(int64_t step) const;

 private:
  IndexedLog log_;
};

}  // namespace zerodrift
