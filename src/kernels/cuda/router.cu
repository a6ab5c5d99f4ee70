// A team routes one token.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

struct RoutingView {
  RoutingView(const Routing& routing, int32_t* all_chosen)
      : scores(routing.scores),
        mass(routing.mass),
        epsilon(routing.epsilon),
        logits(routing.logits.data()),
        ranking(routing.ranks_by().data()),
        chosen(all_chosen),
        tokens(routing.logits.rows()),
        experts(routing.logits.cols()),
        active(routing.weights.cols()) {}

  RouterScores scores;
  float mass;
  double epsilon;
  const float* logits;
  const float* ranking;
  int32_t* chosen;
  int64_t tokens;
  int64_t experts;
  int64_t active;
};

// scalar::RouterRow, with its sums spread over the team.
class TeamRouterRow {
 public:
  __device__ TeamRouterRow(const RoutingView& routing, int64_t token)
      : logits_(routing.logits + token * routing.experts),
        sigmoid_(is_sigmoid(routing.scores)),
        maximum_(sigmoid_ ? 0.0F : row_max(logits_, routing.experts)) {
    const int32_t* chosen = routing.chosen + token * routing.active;
    const bool over_all = routing.scores == RouterScores::kSoftmax;
    sum_ = row_sum(over_all ? routing.experts : routing.active,
                   [&](int64_t i) { return score(over_all ? i : chosen[i]); });
    if (sigmoid_) sum_ = routing.scores == RouterScores::kSigmoid ? 1 : sum_ + routing.epsilon;
  }

  __device__ float share(int64_t e) const { return static_cast<float>(score(e) / sum_); }
  __device__ float slope(int64_t e) const {
    return sigmoid_ ? share(e) * (1.0F - score(e)) : share(e);
  }

 private:
  __device__ float score(int64_t e) const {
    return sigmoid_ ? math::sigmoid(logits_[e]) : math::exp(logits_[e] - maximum_);
  }

  const float* logits_;
  bool sigmoid_;
  float maximum_;
  double sum_ = 0;
};

// Each round takes the best expert that ranks below the last one taken.
__device__ void choose(const float* logits, const float* bias, int64_t experts,
                       std::span<int32_t> chosen) {
  const auto value = [&](int64_t e) { return bias != nullptr ? logits[e] + bias[e] : logits[e]; };
  int nans = 0;
  for (int64_t e = lane_id(); e < experts; e += kTeam) nans += std::isnan(value(e)) ? 1 : 0;
  if (team_sum(nans) > 0) {
    // A NaN has no rank: the choice then depends on the order of search.
    if (lane_id() == 0) scalar::choose_experts(logits, bias, experts, chosen);
    return;
  }
  uint64_t last = ~uint64_t{0};
  for (size_t slot = 0; slot < chosen.size(); ++slot) {
    uint64_t best = 0;
    for (int64_t e = lane_id(); e < experts; e += kTeam) {
      const uint64_t rank = scalar::rank(value(e), e);
      if (rank < last) best = most(best, rank);
    }
    last = team_fold(best, Larger());
    if (lane_id() == 0) chosen[slot] = static_cast<int32_t>(scalar::id_of(last));
  }
}

__global__ void rank_experts_kernel(const float* logits, const float* bias, int64_t tokens,
                                    int64_t experts, ExpertGroups groups, float* ranking) {
  if (team_item_id() >= tokens) return;
  const int64_t first = team_item_id() * experts;
  for (int64_t e = lane_id(); e < experts; e += kTeam) {
    ranking[first + e] = math::sigmoid(logits[first + e]) + bias[e];
  }
  __syncwarp(team_mask());
  if (lane_id() == 0) scalar::keep_best_groups(ranking + first, experts, groups);
}

__global__ void route_kernel(RoutingView routing, const float* bias, float* weights,
                             Precision precision) {
  const int64_t token = team_item_id();
  if (token >= routing.tokens) return;
  const int64_t first = token * routing.active;
  choose(routing.ranking + token * routing.experts, bias, routing.experts,
         {routing.chosen + first, static_cast<size_t>(routing.active)});
  __syncwarp(team_mask());
  const TeamRouterRow row(routing, token);
  for (int64_t slot = first + lane_id(); slot < first + routing.active; slot += kTeam) {
    weights[slot] = scalar::rounded(routing.mass * row.share(routing.chosen[slot]), precision);
  }
}

struct SortShared {
  int32_t lower[kBlockThreads];  // slots of experts before this block's, by thread
  int32_t own[kBlockThreads];
};

// A stable counting sort. A block places one expert's slots, and a thread looks at a run of all.
__global__ void sort_kernel(const int32_t* chosen, int slots, int active, int32_t* sorted_row,
                            int32_t* token, int32_t* offsets) {
  SortShared& shared = shared_memory<SortShared>();
  const auto expert = static_cast<int32_t>(block_id());
  const Range run = piece(thread_id(), ceil_div(slots, kBlockThreads), slots);
  int32_t lower = 0;
  int32_t own = 0;
  for (int64_t slot = run.begin; slot < run.end; ++slot) {
    lower += chosen[slot] < expert ? 1 : 0;
    own += chosen[slot] == expert ? 1 : 0;
  }
  shared.lower[thread_id()] = lower;
  shared.own[thread_id()] = own;
  __syncthreads();
  int32_t row = 0;
  for (int i = 0; i < kBlockThreads; ++i)
    row += shared.lower[i] + (i < thread_id() ? shared.own[i] : 0);
  if (thread_id() == 0) offsets[expert] = row;
  for (int64_t slot = run.begin; own > 0 && slot < run.end; ++slot) {
    if (chosen[slot] != expert) continue;
    sorted_row[slot] = row;
    token[row++] = static_cast<int32_t>(slot) / active;
  }
}

__global__ void route_backward_kernel(RoutingView routing, const float* all_dweights,
                                      float* dlogits) {
  const int64_t token = team_item_id();
  if (token >= routing.tokens) return;
  const TeamRouterRow row(routing, token);
  const int32_t* chosen = routing.chosen + token * routing.active;
  const float* dweights = all_dweights + token * routing.active;
  const float mean = routing.scores == RouterScores::kSigmoid
                         ? 0.0F
                         : static_cast<float>(row_sum(routing.active, [&](int64_t k) {
                             return dweights[k] * row.share(chosen[k]);
                           }));
  for (int64_t e = lane_id(); e < routing.experts; e += kTeam) {
    bool reached = routing.scores == RouterScores::kSoftmax;
    float dweight = 0;
    for (int64_t k = 0; k < routing.active; ++k) {
      if (chosen[k] != e) continue;
      reached = true;
      dweight = dweights[k];
    }
    dlogits[token * routing.experts + e] =
        reached ? routing.mass * (row.slope(e) * (dweight - mean)) : 0.0F;
  }
}

__global__ void softmax_mean_kernel(const float* all_logits, const float* all_values, int64_t rows,
                                    int64_t count, float* means, float* dlogits) {
  const int64_t row = team_item_id();
  if (row >= rows) return;
  const float* logits = all_logits + row * count;
  const float* values = all_values + row * count;
  const float maximum = row_max(logits, count);
  const auto weight = [&](int64_t e) { return math::exp(logits[e] - maximum); };
  const float scale = scalar::inverse(row_sum(count, weight));
  const auto mean =
      static_cast<float>(row_sum(count, [&](int64_t e) { return weight(e) * scale * values[e]; }));
  for (int64_t e = lane_id(); e < count; e += kTeam) {
    dlogits[row * count + e] = weight(e) * scale * (values[e] - mean);
  }
  if (lane_id() == 0) means[row] = mean;
}

Array<int32_t> choose_all(const Routing& routing, Precision precision) {
  Array<int32_t> chosen(routing.weights.size());
  launch(route_kernel, team_each(routing.logits.rows()), {routing, chosen.data()},
         routing.bias.data(), routing.weights.data(), precision);
  return chosen;
}

}  // namespace

void CudaDevice::rank_experts(const Tensor& logits, const Tensor& bias, const ExpertGroups& groups,
                              const Tensor& ranking) {
  launch(rank_experts_kernel, team_each(logits.rows()), logits.data(), bias.data(), logits.rows(),
         logits.cols(), groups, ranking.data());
}

void CudaDevice::route(const Routing& routing, Precision precision) {
  choose_all(routing, precision).read(routing.experts);
}

// The block after the last expert's writes the end of the offsets.
void CudaDevice::route_and_sort(const Routing& routing, const SortedSlots& sorted,
                                Precision precision) {
  launch(sort_kernel, {sorted.offsets.size(), kBlockThreads, sizeof(SortShared)},
         choose_all(routing, precision).data(), static_cast<int>(routing.weights.size()),
         static_cast<int>(routing.weights.cols()), sorted.sorted_row.data<int32_t>(),
         sorted.token.data<int32_t>(), sorted.offsets.data<int32_t>());
}

void CudaDevice::route_backward(const Routing& routing, const Tensor& dweights,
                                const Tensor& dlogits) {
  const Array<int32_t> chosen(routing.experts);
  launch(route_backward_kernel, team_each(dlogits.rows()), {routing, chosen.data()},
         dweights.data(), dlogits.data());
}

void CudaDevice::softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                              const Tensor& dlogits) {
  launch(softmax_mean_kernel, team_each(logits.rows()), logits.data(), values.data(), logits.rows(),
         logits.cols(), mean.data(), dlogits.data());
}

}  // namespace zerodrift::gpu
