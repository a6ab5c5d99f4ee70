#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "zerodrift/errors.h"
#include "zerodrift/hooks.h"
#include "zerodrift/policy.h"

namespace zerodrift {

class Agent;

struct Dataset {
  std::vector<Tokens> prompts;  // a Group's `row` indexes these
  // Stands for whatever else of the data decides the result. A resume refuses a change in it.
  std::string digest;
  // Where saved models take their tokenizer files from, if not from the model's folder.
  std::filesystem::path tokenizer_folder;
  // What the data and the rewards were made from, for run.json. A resume names what has changed in
  // it.
  std::map<std::string, std::string> description;
  // In place of `prompts`, if loss_type is nll or dft. One with no label is skipped and counted.
  std::vector<Example> examples;
  // Makes each completion an episode. Under mpirun every rank gives one, and rank 0's is called.
  std::shared_ptr<Environment> environment;
  // For the Python package, which serves the policy to a harness. It is no part of this interface.
  std::shared_ptr<Agent> agent;
};

// If a callback throws, the run saves a checkpoint and throws the same exception, or for a
// std::filesystem::filesystem_error a RunError.
struct Callbacks {
  // Called on a thread of its own, one rollout at a time and in order. `step` counts the updates
  // before the first one on that rollout. Supervised training has no use for it.
  std::function<Scores(const Rollout& rollout, int64_t step)> reward;

  // These may be empty, and are called on the thread that called train().
  std::function<void(int64_t step)> on_start;
  std::function<void(const std::string& metrics)> on_step;  // the step's line of metrics.jsonl
  std::function<void(const std::filesystem::path& checkpoint)> on_save;
  std::function<void(const std::string& text)> on_notice;
  // The step of the best checkpoint so far, if there is one. Pruning spares it.
  std::function<std::optional<int64_t>()> best_step;
  bool end_with_best = true;  // A run that finishes takes that checkpoint's weights for final/.

  Hooks hooks;
};

struct Outcome {
  int64_t step = 0;      // updates made, those before a resume included
  bool stopped = false;  // it left before the last step: there is a checkpoint, and no final/
  std::string weights_digest;
};

// Its name in transformers.
using TrainOutput = Outcome;

// A GRPO or supervised run. It writes its logs, checkpoints and final/ under `output_dir`.
// Under mpirun, every rank builds one and makes the same calls on it and on its policy. Rank 0
// alone runs the callbacks; results and errors reach all. A stop that another rank requests takes
// effect after the step, and only rank 0 can ask to finish or to save.
class Trainer {
 public:
  // Plans the run's memory, and only then loads the model.
  Trainer(const std::filesystem::path& model_folder, const Options& options, Dataset dataset);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  Policy policy() const;
  int64_t total_steps() const;

  Outcome train(const Callbacks& callbacks);
  // Goes on from `checkpoint`, or from the newest one in `output_dir`.
  Outcome resume(const Callbacks& callbacks, const std::filesystem::path& checkpoint = {});

  // Every rank calls this, and gets the result of `lead`. That runs on rank 0 only, and may use the
  // policy freely.
  std::string run_on_rank_zero(const std::function<std::string()>& lead) { return together(lead); }
  // Another name for it.
  std::string together(const std::function<std::string()>& lead);

  // These may be called from any thread or from a signal handler.
  void request_stop();    // save and return promptly
  void request_finish();  // the same, but the run counts as finished, and writes final/
  void request_save();    // save once the current step is done

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerodrift
