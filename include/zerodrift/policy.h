#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "zerodrift/environment.h"
#include "zerodrift/options.h"
#include "zerodrift/rollout.h"

namespace zerodrift {

// The FP32 master weights during an update, under the tensor names of the model's own files. A
// model with adapters shows only those.
class WeightEditor {
 public:
  virtual ~WeightEditor() = default;

  virtual std::vector<std::string> names() const = 0;
  virtual std::vector<int64_t> shape(const std::string& name) const = 0;
  // A private, row-major copy, which is committed when the callback returns.
  virtual std::span<float> tensor(const std::string& name) = 0;
};

// A model and its current version. Copies share both. Outside mpirun, any thread may call any
// method.
class Policy {
 public:
  // `folder` holds a model or an adapter. Reads `device`, `threads`, `dtype`, `arithmetic`,
  // `max_memory` and the adapters' options.
  explicit Policy(const std::filesystem::path& folder, const Options& options = {});

  int64_t version() const;
  std::string weights_digest() const;

  // Prompt i draws from the random stream of row `first_row + i`.
  Rollout generate(std::span<const Tokens> prompts, const Options& options,
                   int64_t first_row = 0) const;
  // The same, with each completion an episode. Under mpirun, only rank 0's environment is used.
  Rollout play(Environment& environment, std::span<const Tokens> prompts, const Options& options,
               int64_t first_row = 0) const;

  // The same groups, with each completion's log-probs as the learner computes them.
  std::vector<Group> score(std::vector<Group> groups, const Options& options) const;

  // The `loss`, `entropy` and `mean_token_accuracy` over all the labels, and their number as
  // `num_labels`. The loss is `dft` if the options say so, and otherwise `nll`.
  std::map<std::string, double> evaluate(std::span<const Example> examples,
                                         const Options& options) const;

  // The one way in which weights change. `version` must be above the current one. If the callback
  // throws or leaves a value that is not finite, nothing changes. Generation goes on meanwhile.
  void apply_weight_update(int64_t version, const std::function<void(WeightEditor&)>& callback);

  // Writes config, weights and tokenizer files. `dtype` is "float32" or "bfloat16". Adapters are
  // written alone, as PEFT reads them, or with `merge` added into a copy of their base.
  void save(const std::filesystem::path& folder, const std::string& dtype = "float32",
            bool merge = false) const;

 private:
  friend class Trainer;
  friend struct Engine;
  struct State;
  explicit Policy(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace zerodrift
