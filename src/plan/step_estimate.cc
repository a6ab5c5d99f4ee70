#include "plan/step_estimate.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "policy/weight_format.h"

namespace zerodrift {
namespace {

constexpr double kGradientBytes = sizeof(float);

// The bytes of one kind that pass through each rank's two links.
class Links {
 public:
  Links(int64_t ranks, const StepAssumptions& assumed) : assumed_(assumed), busy_(2 * ranks) {}

  void send(int64_t from, int64_t to, double bytes) {
    if (from == to) return;
    const bool inside = from / assumed_.ranks_per_host == to / assumed_.ranks_per_host;
    (inside ? inside_ : between_) += bytes;
    const double rate = 1e9 * (inside ? assumed_.host_gb_per_s : assumed_.network_gb_per_s);
    busy_[2 * from] += bytes / rate;
    busy_[2 * to + 1] += bytes / rate;
  }

  StepEstimate::Traffic total(const char* kind) const {
    return {kind, inside_, between_, std::ranges::max(busy_)};
  }

 private:
  const StepAssumptions& assumed_;
  double inside_ = 0;
  double between_ = 0;
  std::vector<double> busy_;  // seconds of sending and of receiving, for each rank in turn
};

// One call of the learners.
struct LearnerPass {
  std::vector<double> packs;  // the rows of each; the learners take them in turn
  bool backward = false;
  bool reference = false;
  double per_step = 1;
};

class Estimator {
 public:
  Estimator(const Model& model, const Options& options, const RankLayout& layout,
            const WorkLimits& limits, const StepAssumptions& assumed)
      : weights(layout.size(), assumed),
        gradients(layout.size(), assumed),
        tokens(layout.size(), assumed),
        publication(layout.size(), assumed),
        flops(layout.learners().size()),
        model_(model),
        layout_(layout),
        precision_(precision_of(options.dtype)),
        first_taped_(model.layers() - limits.taped_layers) {}

  void add(const LearnerPass& pass) {
    std::vector<double> rows(flops.size());  // by learner
    for (size_t p = 0; p < pass.packs.size(); ++p) {
      rows[p % rows.size()] += pass.per_step * pass.packs[p];
    }
    for (int64_t stage = Model::kEntry; stage <= model_.layers(); ++stage) {
      const bool returns = pass.backward && stage >= model_.lowest_trained_layer();
      const double forwards = returns && stage < first_taped_ ? 2 : 1;
      for (const ParameterId id : model_.parameters_of(stage)) {
        gather(pass, stage, id);
        multiply(rows, stage, id, forwards, returns);
        if (pass.backward) send_partials(pass, stage, id);
      }
      for (int64_t rank = 0; rank < std::ssize(rows); ++rank) {
        dispatch(stage, layout_.learner_team(rank), rank, rows[rank],
                 forwards * activation_bytes() + (returns ? kGradientBytes : 0));
      }
    }
  }

  // The samplers take the groups in turn.
  void add_sampling(int64_t groups, double rows_each) {
    const Range samplers = layout_.samplers();
    for (int64_t rank = samplers.begin; rank < samplers.end; ++rank) {
      const int64_t own = ceil_div(samplers.begin + groups - rank, samplers.size());
      for (int64_t layer = 0; layer < model_.layers(); ++layer) {
        dispatch(layer, layout_.sampler_team(rank), rank, static_cast<double>(own) * rows_each,
                 activation_bytes());
      }
    }
  }

  void add_publication() {
    for (const ParameterId id : model_.trained_parameters()) {
      for (int64_t rank = 0; rank < layout_.size(); ++rank) {
        if (layout_.keeps(rank, id)) publication.send(layout_.owner(id), rank, weight_bytes(id));
      }
    }
  }

  Links weights;
  Links gradients;
  Links tokens;
  Links publication;
  std::vector<double> flops;  // by learner

 private:
  double activation_bytes() const { return static_cast<double>(size_of(dtype_for(precision_))); }

  double weight_bytes(ParameterId id) const {
    const Parameter& p = model_.parameters()[id];
    return static_cast<double>(p.size() * size_of(transfer_dtype(p, precision_)));
  }

  // Of a row's work on this parameter: 1, or for an expert the chance that the row goes there.
  double share_of(const Parameter& p) const {
    if (p.expert < 0) return 1;
    return static_cast<double>(model_.spec().layers[p.layer].moe()->router.active) /
           static_cast<double>(p.experts);
  }

  // The rank that works on the parameter for this learner's rows.
  int64_t worker_for(int64_t learner, ParameterId id) const {
    if (model_.parameters()[id].expert < 0) return learner;
    int64_t rank = layout_.learner_team(learner).begin;
    while (!layout_.learns_with(rank, id)) ++rank;
    return rank;
  }

  // A round of packs gathers each layer going forward and again going back. The head's weights
  // serve both ways, and the entry's stay from the end of one round for the start of the next.
  void gather(const LearnerPass& pass, int64_t stage, ParameterId id) {
    const int64_t rounds = ceil_div(std::ssize(pass.packs), layout_.learners().size());
    int64_t times = rounds;
    if (pass.backward && stage < model_.layers()) times += stage == Model::kEntry ? 1 : rounds;
    for (int64_t rank = 0; rank < layout_.learners().end; ++rank) {
      if (!layout_.gathers(rank, id, pass.reference)) continue;
      weights.send(layout_.owner(id), rank,
                   pass.per_step * static_cast<double>(times) * weight_bytes(id));
    }
  }

  // Going back costs one product for the input's gradient, and one for a trained weight's.
  void multiply(std::span<const double> rows, int64_t stage, ParameterId id, double forwards,
                bool returns) {
    const Parameter& p = model_.parameters()[id];
    if (!p.is_matrix() || (stage == Model::kEntry && id == model_.embedding())) return;
    const double products = forwards + (returns ? 1 : 0) + (returns && p.trained ? 1 : 0);
    for (int64_t rank = 0; rank < std::ssize(rows); ++rank) {
      flops[worker_for(rank, id)] +=
          2 * products * share_of(p) * rows[rank] * static_cast<double>(p.size());
    }
  }

  // The embedding's partial has only the rows that were looked up.
  void send_partials(const LearnerPass& pass, int64_t stage, ParameterId id) {
    const Parameter& p = model_.parameters()[id];
    if (!p.trained) return;
    const bool lookups = stage == Model::kEntry && id == model_.embedding();
    const bool padded = lookups && model_.spec().padding_token >= 0;
    const auto most_rows = static_cast<double>(p.rows - (padded ? 1 : 0));
    for (int64_t pack = 0; pack < std::ssize(pass.packs); ++pack) {
      const double rows = lookups ? std::min(most_rows, pass.packs[pack]) : most_rows;
      gradients.send(worker_for(pack % layout_.learners().size(), id), layout_.owner(id),
                     rows * static_cast<double>(p.cols) * kGradientBytes);
    }
  }

  // Rows go to their experts and return. `bytes` is an element's size, summed over the passes.
  void dispatch(int64_t stage, Range team, int64_t rank, double rows, double bytes) {
    if (stage < 0 || stage >= model_.layers()) return;
    const MoeSpec* moe = model_.spec().layers[stage].moe();
    if (moe == nullptr) return;
    const int64_t experts = moe->router.experts;
    for (int64_t peer = team.begin; peer < team.end; ++peer) {
      const int64_t held = RankLayout::experts_of(peer - team.begin, team.size(), experts).size();
      const double one_way = rows * bytes *
                             static_cast<double>(model_.spec().hidden * moe->router.active * held) /
                             static_cast<double>(experts);
      tokens.send(rank, peer, one_way);
      tokens.send(peer, rank, one_way);
    }
  }

  const Model& model_;
  const RankLayout& layout_;
  Precision precision_;
  int64_t first_taped_;
};

void check(const StepAssumptions& assumed, int64_t groups, const Workload& work) {
  for (const auto& [name, value] :
       {std::pair("ranks_per_host", static_cast<double>(assumed.ranks_per_host)),
        {"host_gb_per_s", assumed.host_gb_per_s},
        {"network_gb_per_s", assumed.network_gb_per_s},
        {"tflops", assumed.tflops}}) {
    if (!std::isfinite(value) || value < 1e-6)
      fail("{} is {}, but must be finite and at least 1e-6", name, value);
  }
  const int64_t tokens = assumed.step_tokens.value_or(groups);
  if (tokens < groups) fail("step_tokens is {}, but a step has {} groups", tokens, groups);
  // One of an agent's episodes may make many trajectories.
  if (const int64_t most = groups * work.group_rows(); tokens > most && !work.agent) {
    fail("step_tokens is {}, but these lengths allow a step at most {}", tokens, most);
  }
}

// As the learner cuts them, from groups of equal length.
std::vector<double> equal_packs(int64_t groups, double rows_each, int64_t pack_tokens) {
  const auto size = static_cast<int64_t>(std::ceil(static_cast<double>(pack_tokens) / rows_each));
  std::vector<double> packs;
  for (int64_t i = 0; i * size < groups; ++i) {
    packs.push_back(static_cast<double>(piece(i, size, groups).size()) * rows_each);
  }
  return packs;
}

}  // namespace

StepEstimate estimate_step(const Model& model, const Options& options, const RankLayout& layout,
                           const Workload& work, const WorkLimits& limits,
                           const StepAssumptions& assumed) {
  const int64_t groups = options.prompts_per_step;
  check(assumed, groups, work);
  // Only a balance loss makes the learner run a completion's last token.
  const bool balanced = work.balanced && model.spec().experts() > 0;
  const int64_t tokens = assumed.step_tokens.value_or(
      groups * (work.group_rows() - (balanced ? 0 : work.generations)));
  const double learned = static_cast<double>(tokens) / static_cast<double>(groups);
  const double scored =
      std::max(1.0, learned - static_cast<double>(balanced ? work.generations : 0));

  Estimator estimator(model, options, layout, limits, assumed);
  const LearnerPass update{.packs = equal_packs(groups, learned, work.pack_tokens),
                           .backward = true};
  const std::vector<double> scored_packs = equal_packs(groups, scored, work.pack_tokens);
  const int64_t interval = options.rollout_interval.value_or(options.rollout_slices);
  const double batches = 1 / static_cast<double>(interval);  // for each step
  estimator.add(update);
  if (options.beta != 0) estimator.add({.packs = scored_packs, .reference = true});
  if (options.top_entropy_quantile < 1) estimator.add({scored_packs});
  // One group of a batch that may go stale is checked when it has been sampled.
  if (options.rollout_ahead > 0 || interval > 1) {
    estimator.add({.packs = {scored}, .per_step = batches});
  }
  estimator.add_publication();
  const double token_seconds = estimator.tokens.total("").seconds;
  if (!work.agent) estimator.add_sampling(work.sampled_groups, scored * batches);

  StepEstimate estimate{
      tokens,
      std::ssize(update.packs),
      {estimator.weights.total("weights"), estimator.gradients.total("gradients"),
       estimator.tokens.total("tokens"), estimator.publication.total("publication")},
      std::ranges::max(estimator.flops) / (1e12 * assumed.tflops)};
  auto& [weights, gradients, dispatched, publication] = estimate.traffic;
  dispatched.seconds = token_seconds;
  const double beside = limits.overlaps_gradients ? gradients.seconds : 0;
  estimate.seconds = std::max(estimate.compute_seconds, weights.seconds + beside) +
                     (gradients.seconds - beside) + dispatched.seconds + publication.seconds;
  return estimate;
}

}  // namespace zerodrift
