#include "learn/adamw.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

constexpr const char* kFile = "optimizer";
constexpr const char* kFirst = ".exp_avg";
constexpr const char* kSecond = ".exp_avg_sq";

// The root of the leaves' sum. Throws, naming the tensor, if a leaf is not finite.
double fold_norm(const std::vector<double>& leaves, std::span<const ParameterId> ids,
                 const Parameters& parameters, const char* what) {
  double sum = 0;
  auto leaf = leaves.begin();
  for (const ParameterId id : ids) {
    const auto end = leaf + ceil_div(parameters[id].size(), kLeafSize);
    sum = std::accumulate(leaf, end, sum);
    if (!std::isfinite(sum)) {
      fail<RunError>("the {} of {} is not finite, so the update was refused and nothing changed",
                     what, parameters[id].name);
    }
    leaf = end;
  }
  return std::sqrt(sum);
}

// Calls body(range, buffer) over pieces of a tensor.
template <class Body>
void for_pieces(const Tensor& tensor, const Body& body) {
  std::vector<float> buffer;
  for (int64_t i = 0; i * Storage::kPiece < tensor.size(); ++i) {
    const Range range = piece(i, Storage::kPiece, tensor.size());
    buffer.resize(range.size());
    body(range, buffer);
  }
}

}  // namespace

AdamW::AdamW(Device& device, const Parameters& parameters, const Options& options)
    : device_(device),
      parameters_(parameters),
      options_(options),
      trained_(trained_in_name_order(parameters)) {
  for (const ParameterId id : trained_) {
    first_moments_.push_back(device.zeros(parameters[id].rows, parameters[id].cols));
    second_moments_.push_back(device.zeros(parameters[id].rows, parameters[id].cols));
  }
}

AdamW::Proposal AdamW::propose(const Master& master, const Gradients& gradients,
                               double learning_rate, int64_t step) const {
  std::vector<Tensor> totals;
  std::vector<AdamTensors> tensors;
  for (size_t i = 0; i < trained_.size(); ++i) {
    const ParameterId id = trained_[i];
    const bool decays = options_.weight_decay_all || parameters_[id].is_matrix();
    totals.push_back(gradients.totals()[id]);
    tensors.push_back({master.held(id), totals.back(), first_moments_[i], second_moments_[i],
                       decays ? static_cast<float>(learning_rate * options_.weight_decay) : 0.0F});
  }
  const double norm = fold_norm(device_.leaf_squares(totals), trained_, parameters_, "gradient");
  const double limit = options_.max_grad_norm;
  const double beta1 = options_.adam_beta1;
  const double beta2 = options_.adam_beta2;
  const AdamStep constants{
      .gradient_scale = static_cast<float>(limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1),
      .first_rate = static_cast<float>(1 - beta1),
      .second_keep = static_cast<float>(beta2),
      .second_rate = static_cast<float>(1 - beta2),
      .step_size = static_cast<float>(learning_rate / (1 - math::integer_pow(beta1, step))),
      .root_scale = static_cast<float>(1 / std::sqrt(1 - math::integer_pow(beta2, step))),
      .epsilon = static_cast<float>(options_.adam_epsilon)};
  const double change =
      fold_norm(device_.try_adamw(constants, tensors), trained_, parameters_, "next value");
  const auto commit = [this, constants, tensors](Master&) { device_.adamw(constants, tensors); };
  return {{trained_, commit}, norm, change};
}

void AdamW::write(const Path& folder) const {
  std::vector<TensorToWrite> tensors;
  const auto add = [&](const std::string& name, const Tensor& moment) {
    tensors.push_back(
        {name, {moment.rows(), moment.cols()}, false, [this, moment](const auto& emit) {
           for_pieces(moment, [&](Range range, std::span<float> buffer) {
             device_.download(moment.elements(range), buffer);
             emit(buffer);
           });
         }});
  };
  for (size_t i = 0; i < trained_.size(); ++i) {
    add(parameters_[trained_[i]].name + kFirst, first_moments_[i]);
    add(parameters_[trained_[i]].name + kSecond, second_moments_[i]);
  }
  write_tensors(folder, kFile, tensors);
}

void AdamW::read(const Path& folder) const {
  const TensorFiles files(folder, kFile);
  const auto load = [&](const std::string& name, const Tensor& moment) {
    if (!files.contains(name) ||
        files.entries().at(name).shape != Shape{moment.rows(), moment.cols()}) {
      fail("{}: the optimizer's tensor {} is missing or misshapen", folder.string(), name);
    }
    for_pieces(moment, [&](Range range, std::span<float> buffer) {
      files.read(name, range.begin, buffer);
      device_.upload(buffer, moment.elements(range));
    });
  };
  for (size_t i = 0; i < trained_.size(); ++i) {
    load(parameters_[trained_[i]].name + kFirst, first_moments_[i]);
    load(parameters_[trained_[i]].name + kSecond, second_moments_[i]);
  }
}

}  // namespace zerodrift
