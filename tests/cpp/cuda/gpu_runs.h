#pragma once

#include <gtest/gtest.h>

#include "io/json.h"
#include "support/job.h"

namespace zerodrift::test {

// Trains on `cuda`, and then on the CPU in the arithmetic that the first run recorded.
inline void expect_cpu_digest(const Path& model, Options options) {
  std::vector<std::string> digests;
  for (const char* device : {"cuda", "cpu"}) {
    const TempFolder folder;
    options.device = device;
    options.output_dir = folder / "run";
    const bool supervised = options.loss_type == "nll";
    Trainer trainer(model, options, supervised ? tiny_examples() : tiny_dataset());
    const std::string initial = trainer.policy().weights_digest();
    const Outcome outcome = trainer.train(supervised ? Callbacks() : Callbacks{tiny_reward});
    EXPECT_EQ(outcome.step, options.max_steps);
    EXPECT_NE(outcome.weights_digest, initial);
    digests.push_back(outcome.weights_digest);
    options.arithmetic = read_json(folder / "run" / "run.json")["options"]["arithmetic"];
  }
  EXPECT_EQ(digests[0], digests[1]);
}

}  // namespace zerodrift::test
