#include "learn/adamw.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

constexpr const char* kFirst = ".exp_avg";
constexpr const char* kSecond = ".exp_avg_sq";

}  // namespace

double fold_norm(std::span<const double> squares, const Parameters& parameters, const char* what) {
  double sum = 0;
  for (const ParameterId id : trained_in_name_order(parameters)) {
    sum += squares[id];
    if (!std::isfinite(sum)) {
      fail<RunError>("the {} of {} is not finite, so the update was refused and nothing changed",
                     what, parameters[id].name);
    }
  }
  return std::sqrt(sum);
}

AdamW::AdamW(Device& device, const Parameters& parameters, const Options& options,
             std::optional<std::vector<ParameterId>> owned)
    : device_(device),
      parameters_(parameters),
      options_(options),
      trained_(owned ? std::move(*owned) : trained_in_name_order(parameters)) {
  for (const ParameterId id : trained_) {
    first_moments_.push_back(device.zeros(parameters[id].rows, parameters[id].cols));
    second_moments_.push_back(device.zeros(parameters[id].rows, parameters[id].cols));
  }
}

std::vector<double> AdamW::by_parameter(const std::vector<double>& leaves) const {
  std::vector<double> sums(parameters_.size());
  auto leaf = leaves.begin();
  for (const ParameterId id : trained_) {
    const auto end = leaf + ceil_div(parameters_[id].size(), kLeafSize);
    sums[id] = std::accumulate(std::exchange(leaf, end), end, 0.0);
  }
  return sums;
}

std::vector<double> AdamW::gradient_squares(const Gradients& gradients) const {
  std::vector<Tensor> totals;
  for (const ParameterId id : trained_) totals.push_back(gradients.totals()[id]);
  return by_parameter(device_.leaf_squares(totals));
}

AdamW::Trial AdamW::try_step(const MasterWeights& master, const Gradients& gradients,
                             double gradient_norm, double learning_rate, int64_t step) const {
  std::vector<AdamTensors> tensors;
  for (size_t i = 0; i < trained_.size(); ++i) {
    const ParameterId id = trained_[i];
    const bool decays = options_.weight_decay_all || parameters_[id].is_matrix() ||
                        parameters_[id].role == Role::kVector;
    tensors.push_back({master.held(id), gradients.totals()[id], first_moments_[i],
                       second_moments_[i],
                       decays ? static_cast<float>(learning_rate * options_.weight_decay) : 0.0F});
  }
  const double limit = options_.max_grad_norm;
  const double beta1 = options_.adam_beta1;
  const double beta2 = options_.adam_beta2;
  const AdamStep constants{
      .gradient_scale =
          static_cast<float>(limit > 0 ? std::min(1.0, limit / (gradient_norm + 1e-6)) : 1),
      .first_rate = static_cast<float>(1 - beta1),
      .second_keep = static_cast<float>(beta2),
      .second_rate = static_cast<float>(1 - beta2),
      .step_size = static_cast<float>(learning_rate / (1 - math::integer_pow(beta1, step))),
      .root_scale = static_cast<float>(1 / std::sqrt(1 - math::integer_pow(beta2, step))),
      .epsilon = static_cast<float>(options_.adam_epsilon)};
  const auto commit = [this, constants, tensors](MasterWeights&) {
    device_.adamw(constants, tensors);
  };
  return {{trained_, commit}, by_parameter(device_.try_adamw(constants, tensors))};
}

std::vector<NamedTensor> AdamW::state() const {
  std::vector<NamedTensor> state;
  for (size_t i = 0; i < trained_.size(); ++i) {
    state.push_back({parameters_[trained_[i]].name + kFirst, first_moments_[i]});
    state.push_back({parameters_[trained_[i]].name + kSecond, second_moments_[i]});
  }
  return state;
}

}  // namespace zerodrift
