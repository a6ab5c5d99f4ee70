#include "learn/losses/loss.h"

#include "io/options_json.h"
#include "learn/losses/policy_gradient.h"
#include "learn/losses/supervised.h"
#include "learn/losses/user_loss.h"

namespace zerodrift {

std::unique_ptr<const Loss> make_loss(const Options& options, const ModelSpec& spec,
                                      const TrainingBatch& batch) {
  if (is_supervised(options)) return std::make_unique<SupervisedLoss>(options, spec, batch.groups);
  if (!batch.user_loss.gradients.empty()) return std::make_unique<GivenLoss>(options, spec, batch);
  return std::make_unique<PolicyGradientLoss>(options, spec, batch);
}

bool is_masked(const Trajectory& trajectory, const Options& options) {
  return trajectory.target_count() == 0 ||
         (options.mask_truncated_completions && !trajectory.finished);
}

void check_loss_options(const Options& options, const ModelSpec& spec) {
  if (options.router_aux_loss_coef != 0 && !spec.has_balance_loss) {
    fail("router_aux_loss_coef is {}, but {} has no balance loss; set it to 0",
         options.router_aux_loss_coef, spec.type);
  }
  if (options.use_adaptive_entropy && options.entropy_coef_min > options.entropy_coef_max) {
    fail("entropy_coef_min is {}, which is more than entropy_coef_max ({})",
         options.entropy_coef_min, options.entropy_coef_max);
  }
  if (options.sync_ref_model && options.beta == 0) {
    fail("sync_ref_model is set, but with beta 0 there is no reference to move");
  }
}

std::vector<std::string> loss_notices(const Options& options, int64_t total_steps, bool user_loss,
                                      bool user_advantages) {
  std::vector<std::string> texts;
  const Json given = result_options(options);
  const Json defaults = result_options(Options());
  const auto only = [&](const char* when, bool holds, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (holds || given.at(name) == defaults.at(name)) continue;
      texts.push_back(fmt::format("{} has no effect here; it acts only with {}.", name, when));
    }
  };
  const std::string& type = options.loss_type;
  const bool soft = type == "sapo" || type == "vespo";
  const bool off_policy =
      options.rollout_interval.value_or(options.rollout_slices) > 1 || options.rollout_ahead > 0;
  only("the built-in losses, and not with loss_func", !user_loss,
       {"loss_type", "epsilon", "epsilon_high", "importance_sampling_level", "delta",
        "use_bias_correction_kl", "entropy_coef", "off_policy_mask_threshold"});
  only("the built-in advantages, and not with advantage_func", !user_advantages,
       {"scale_rewards", "advantage_epsilon", "multi_objective_aggregation"});
  only("dynamic_sampling", options.dynamic_sampling, {"dynamic_sampling_tries"});
  only("a loss_type that clips", !soft, {"epsilon_high"});
  only("dapo, grpo, dr_grpo or luspo", !soft && type != "cispo", {"epsilon", "delta"});
  only("off-policy updates, such as those of num_iterations 2", off_policy,
       {"delta", "off_policy_mask_threshold"});
  only("a loss_type other than vespo", type != "vespo", {"importance_sampling_level"});
  only("loss_type sapo", type == "sapo", {"sapo_temperature_pos", "sapo_temperature_neg"});
  only("loss_type vespo", type == "vespo",
       {"vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"});
  only("use_adaptive_entropy", options.use_adaptive_entropy,
       {"entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max"});
  only("sync_ref_model", options.sync_ref_model, {"ref_model_sync_steps", "ref_model_mixup_alpha"});
  only("sum_then_normalize", options.multi_objective_aggregation == "sum_then_normalize",
       {"scale_rewards"});
  if (options.sync_ref_model && total_steps <= options.ref_model_sync_steps) {
    texts.push_back(
        fmt::format("The reference never moves in {} steps, since ref_model_sync_steps is {}.",
                    total_steps, options.ref_model_sync_steps));
  }
  if (user_loss && options.beta != 0) {
    texts.emplace_back(
        "With loss_func, beta only provides ref_logprobs: a KL term is the function's to add.");
  }
  if (type == "bnpo") {
    texts.emplace_back(
        "loss_type bnpo runs as dapo: it divides by the whole update's tokens, so that the result "
        "does not depend on the micro-batches.");
  }
  if (type == "luspo" && options.importance_sampling_level == "token") {
    texts.emplace_back(
        "LUSPO's paper uses importance_sampling_level sequence; this run has token.");
  }
  return texts;
}

}  // namespace zerodrift
