#pragma once

#include <span>

#include "sources/data_order.h"
#include "sources/training_data.h"

namespace zerodrift {

// Throws InputError for an option that is about sampling, or about a policy-gradient loss.
void check_supervised_options(const Options& options);

// The rows that have a label. Throws InputError if none has, or if an example is malformed.
std::vector<int64_t> labelled_rows(std::span<const Example> examples, const ModelSpec& spec);

// The examples of a supervised run.
class ExampleData : public TrainingData {
 public:
  ExampleData(std::span<const Example> examples, const Options& options, const ModelSpec& spec);

  int64_t longest() const override;
  int64_t steps_per_epoch() const override { return order_.batches_per_epoch(); }
  std::vector<std::string> check(const Callbacks& callbacks, int64_t total_steps) const override;
  std::unique_ptr<BatchSource> make_source(Executor& executor, const Callbacks& callbacks,
                                           int64_t total_steps, const StopFlag& stop) override;

 private:
  std::span<const Example> examples_;
  std::vector<int64_t> rows_;
  DataOrder order_;
};

}  // namespace zerodrift
