// What an update minimises. To add an objective, implement Loss and name it in make_loss().
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "learn/metrics.h"
#include "policy/runtime.h"
#include "sequence/trajectory.h"

namespace zerodrift {

// The learner's view of a group's tokens: by trajectory, then token. A fed token's entry is zero.
using GroupScores = std::vector<std::vector<TokenScore>>;

// The tokens whose entropy is at least `least`, of which the update has `tokens`.
struct EntropyCut {
  float least = 0;
  int64_t tokens = 0;
};

// By group, trajectory and token.
template <class T>
using ByToken = std::vector<std::vector<std::vector<T>>>;

// What a user's loss function returned for an update.
struct UserLoss {
  double value = 0;
  ByToken<float> gradients;  // by each token's log-prob
};

// One update's groups, and what its loss needs to know about them.
struct TrainingBatch {
  std::vector<TrajectoryGroup> groups;          // their log-probs are the old policy's
  std::vector<std::vector<double>> advantages;  // by group, then trajectory
  ByToken<float> reference_logprobs;      // the KL reference's, unfiltered; empty without a KL term
  std::optional<EntropyCut> entropy_cut;  // if only those tokens are trained on
  std::optional<double> entropy_coef;     // if it is not the option's
  ByToken<double> token_advantages;       // if there are any, they replace `advantages`
  UserLoss user_loss;                     // if it has gradients, it is the loss
};

// A function of one batch's token scores. Whatever it normalises by must count the whole batch, so
// that a token's gradient does not depend on how the groups are divided up.
class Loss {
 public:
  // The loss's derivatives by the score of a trajectory's token, which is one of its targets.
  using TokenGradient = std::function<ScoreGradient(int64_t token, const TokenScore&)>;

  virtual ~Loss() = default;

  // The distribution that tokens are scored under.
  virtual Filter filter() const = 0;
  // False if the group's gradient is sure to be zero, which spares its backward pass.
  virtual bool has_gradient(int64_t group) const = 0;
  // Whether a token's gradient depends on the scores of its trajectory's other tokens.
  virtual bool needs_whole_trajectories() const = 0;
  // `scores` are the trajectory's if needs_whole_trajectories(), and otherwise empty.
  virtual TokenGradient gradient(int64_t group, int64_t trajectory,
                                 std::span<const TokenScore> scores) const = 0;
  // The weight of the routers' balance loss, which the learner averages over the packs.
  virtual double balance_coefficient() const = 0;

  virtual int64_t trained_tokens() const = 0;
  // Adds `loss` and its other metrics, given the scores of every group. A loss with importance
  // ratios adds ratio/min, ratio/max and clip_ratio/region_mean, which on-policy updates check.
  virtual void measure(std::span<const GroupScores> scores, Metrics& metrics) const = 0;
};

// The loss that the options ask for. They and the batch must outlive it.
std::unique_ptr<const Loss> make_loss(const Options& options, const ModelSpec& spec,
                                      const TrainingBatch& batch);

// Throws InputError if the options ask this model for a loss that it does not have.
void check_loss_options(const Options& options, const ModelSpec& spec);
// What to tell the user about options that were set and do not act as they may expect.
std::vector<std::string> loss_notices(const Options& options, int64_t total_steps,
                                      bool user_loss = false, bool user_advantages = false);

// Whether the trajectory is left out of a policy-gradient loss.
bool is_masked(const Trajectory& trajectory, const Options& options);

}  // namespace zerodrift
