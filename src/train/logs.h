// metrics.jsonl, experts.jsonl and the source's own logs.
#pragma once

#include <map>
#include <string>

#include "train/training_loop.h"

namespace zerodrift {

// A checkpoint makes the logs durable, and a resume cuts them back to its step. So no line is lost,
// doubled or torn, whenever the process died.
class LogWriter {
 public:
  explicit LogWriter(Path folder) : folder_(std::move(folder)) {}

  // Returns the line of metrics.jsonl.
  std::string append(const StepResult& result, const BatchSource& source);

  void sync() const;
  // Removes what later steps wrote.
  void rewind(int64_t step) const;

 private:
  Path folder_;
};

using StepDigests = std::map<int64_t, std::string>;

// The weights' digest after each step whose line of metrics.jsonl is whole.
StepDigests logged_digests(const Path& folder);

// The same, but a line that is damaged is an error. A last line that is unfinished is left out.
StepDigests read_digests(const Path& folder);

}  // namespace zerodrift
