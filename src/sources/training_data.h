#pragma once

#include <memory>
#include <string>
#include <vector>

#include "executor/executor.h"
#include "sources/batch_source.h"
#include "zerodrift/trainer.h"

namespace zerodrift {

// A dataset that has passed its checks, and the kind of training that it is for.
class TrainingData {
 public:
  virtual ~TrainingData() = default;

  // Of the prompts or examples that are used, in tokens.
  virtual int64_t longest() const = 0;
  virtual int64_t steps_per_epoch() const = 0;
  // Throws InputError if the callbacks do not suit this kind of training. Returns what to tell the
  // user about the data and the objective.
  virtual std::vector<std::string> check(const Callbacks& callbacks, int64_t total_steps) const = 0;
  // The arguments must outlive the result.
  virtual std::unique_ptr<BatchSource> make_source(Executor& executor, const Callbacks& callbacks,
                                                   int64_t total_steps, const StopFlag& stop) = 0;
};

// Throws InputError if the options cannot be trained with.
void check_training_options(const Options& options, const Model& model);

// Throws InputError if the dataset does not suit the options or the model. The first two must
// outlive the result.
std::unique_ptr<TrainingData> make_training_data(const Dataset& dataset, const Options& options,
                                                 const Model& model);

}  // namespace zerodrift
