// The engine below its public interface, where a test chooses the device and how work is cut up.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "executor/executor.h"
#include "policy/model_files.h"
#include "zerodrift/trainer.h"

namespace zerodrift::test {

// Three updates on two groups of three short completions, which move every weight visibly.
Options tiny_options();
// With adapters on every projection, if `adapted`. Their scale is no power of two, so it rounds.
Options with_adapters(Options options, bool adapted = true);

// A dtype in the portable arithmetic, or a tensor-core arithmetic in BF16.
inline constexpr std::array kModes = {"float32", "bfloat16", "hopper", "ampere"};
Options in_mode(Options options, const std::string& mode);

// Random prompts. The default lengths end short of, on and past the edges of tiles and pages.
Dataset tiny_dataset(const std::vector<int64_t>& lengths = {5, 70, 33, 1, 64, 12});

// The same three updates, each on four examples.
Options supervised_options();
// Random examples. By turns, their labels are all their tokens, the last half, and runs of three.
Dataset tiny_examples(const std::vector<int64_t>& lengths = {5, 70, 33, 2, 64, 12, 3, 9, 40, 7});

// Differs between the completions of a group.
Scores tiny_reward(const Rollout& rollout, int64_t step);

// Nothing is split, nothing recomputed, and no sequence waits.
inline constexpr WorkLimits kRoomy{.chunk_rows = 1 << 14,
                                   .head_rows = 1 << 14,
                                   .merged_packs = 1 << 14,
                                   .taped_layers = 1 << 14,
                                   .running_sequences = 1 << 14,
                                   .kv_pages = 1 << 14};

// What a number of updates came to.
struct Trace {
  std::vector<std::string> digests;  // of the weights after each
  std::vector<std::string> metrics;  // each one's, as a JSON object
  std::vector<Rollout> rollouts;     // those that each trained on, if it sampled
  WorkCounts work;                   // summed
};

// One update's gradient, by ParameterId. It is empty where a parameter is not trained.
struct Learned {
  BackwardResult backward;
  std::vector<std::vector<float>> gradients;
};

// A model loaded for training.
class Rig {
 public:
  // With no device chosen, it has the CPU and one thread.
  explicit Rig(const Path& folder, Options given = tiny_options(),
               std::shared_ptr<Device> chosen = nullptr);

  SampledGroups sample_trajectories(const std::vector<Tokens>& prompts, int64_t batch = 0) const;
  Rollout sample(const std::vector<Tokens>& prompts, int64_t batch = 0) const;
  std::vector<GroupScores> score_trajectories(std::vector<TrajectoryGroup> groups) const;
  std::vector<GroupScores> score(std::span<const Group> groups) const;
  // Commits nothing. Completions without log-probs are given the learner's own.
  Learned learn_trajectories(TrainingBatch batch) const;
  Learned learn(const std::vector<Group>& groups,
                const std::vector<std::vector<double>>& advantages) const;
  // Makes `max_steps` updates on the examples, or under tiny_reward through the parity check.
  Trace train(const Dataset& dataset = tiny_dataset());

  ParameterId id_of(const std::string& name) const;
  // Publishes the next version.
  void edit(const std::function<void(WeightEditor&)>& callback);

  Options options;
  MemoryPlan plan{kRoomy};
  WorkLimits& limits = plan.limits;
  std::shared_ptr<Device> device;
  Model model;
  PolicyStore store;
  std::shared_ptr<Communicator> communicator = single_process();
  RankLayout layout{model};
  mutable Executor executor{{*communicator, layout, store, options, plan}};
};

}  // namespace zerodrift::test
