#include "plan/planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/machine.h"
#include "model/adapter_files.h"
#include "plan/fitter.h"
#include "policy/loader.h"
#include "policy/weight_format.h"

namespace zerodrift {
namespace {

// For Python, the tokenizer and the data: this much, or what the process holds and some growth,
// rounded up so that the next start of the same run most likely plans alike.
constexpr int64_t kLeastAllowance = 256 * kMiB;
constexpr int64_t kProcessGrowth = 96 * kMiB;
// On a GPU: the driver's context and kernels, and what the allocator's pool holds besides tensors.
constexpr int64_t kGpuAllowance = 1024 * kMiB;
// On the host: the JSON and the learner's indices for the rollout in use.
constexpr int64_t kHostBytesPerToken = 192;
// On the host: the HTTP server's connections, and the bodies that it holds.
constexpr int64_t kServerBytes = 64 * kMiB;
constexpr int64_t kScoreRows = 56;  // of attention, that a thread holds
constexpr int64_t kServedSequences = 64;
// Most requests allow a reply as long as the context, and few have one.
constexpr int64_t kServedLookahead = 256;

// Every rollout that is held has, for each completion, its ids, log-probs and rewards, and its text
// with the prompt's. An episode has its messages as well, in its transcript and in its notes.
int64_t rollout_bytes(const Workload& work) {
  return work.sampled_groups * work.generations *
         (512 + (work.episodes ? 96 : 24) * (work.prompt_length + work.completion_length));
}

int64_t master_bytes(const Parameter& parameter) {
  return round_up(parameter.size() * kFloat, Arena::kAlignment);
}

}  // namespace

Planner::Planner(const Model& model, const Device& device, const Options& options,
                 const Path& folder, int64_t processes)
    : model_(model),
      device_(device),
      precision_(precision_of(options.dtype)),
      costs_(model, device, precision_),
      forms_(folder.empty() ? std::vector<StoredForm>(model.parameters().size())
                            : stored_forms(model, folder)),
      threads_(options.threads.value_or(usable_cpus())),
      gpu_free_(device.own_free_memory()),
      process_bytes_(
          std::max(kLeastAllowance, round_up(resident_memory() + kProcessGrowth, 32 * kMiB))),
      limit_(options.max_memory.value_or(
          gpu_free_.value_or(resident_memory() + free_memory() / processes / 16 * 15))),
      stated_limit_(options.max_memory.has_value()) {
  // An adapter's tensor is read and written whole, and reordered in a second buffer.
  for (const StoredTensor& tensor : adapter_tensors(model)) {
    file_buffers_ = std::max(file_buffers_, 2 * element_count(tensor.shape) * kFloat);
  }
  // An interleaved expert's gate and up are reordered together as they are saved.
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.expert != 0 || !model.spec().weight_maps.front().interleaves(parameter)) continue;
    file_buffers_ = std::max(file_buffers_, 2 * parameter.size() * kFloat);
  }
}

// Packed. What no update will change keeps the form that its file has.
int64_t Planner::stored_bytes(ParameterId id, bool training) const {
  const Parameter& p = model_.parameters()[id];
  return weight_bytes(device_, p, precision_, training && p.trained ? StoredForm() : forms_[id]);
}

// Of its owner's share of the KL reference; see KlReference.
int64_t Planner::reference_bytes(ParameterId id, const RankLayout& layout) const {
  if (layout.has_one_learner(id)) return stored_bytes(id, true);
  const Parameter& p = model_.parameters()[id];
  return round_up(p.size() * size_of(transfer_dtype(p, precision_)), Arena::kAlignment);
}

// Checking a checkpoint holds one trained parameter at a time in FP32, and loading pieces of any.
int64_t Planner::widest_parameter() const {
  int64_t widest = 0;
  for (const Parameter& p : model_.parameters()) {
    widest = std::max(widest, p.trained ? p.size() * kFloat : useful_loading_bytes(p, threads_));
  }
  return widest;
}

MemoryPlan Planner::start(const Workload& work, int64_t least_scratch) const {
  const int64_t groups = work.sampled_groups > 0 ? work.sampled_groups : work.groups;
  const double tokens = static_cast<double>(groups) * static_cast<double>(work.group_rows());
  if (tokens > 0x1p31) {
    fail("a batch of {} groups of {} tokens passes the limit of 2^31 tokens", groups,
         work.group_rows());
  }
  if (gpu_free_) {
    return {.parts = {{"allowance", kGpuAllowance}},
            .limit = limit_,
            .stated_limit = stated_limit_,
            .on_gpu = true};
  }
  // A thread holds the largest of: matmul blocks, a row of weights and ranks over the vocabulary,
  // and a few rows of attention scores. Beside them it has under 1 MiB of narrowed operands.
  const int64_t length = work.prompt_length + work.completion_length;
  const int64_t scratch = 2 * kMiB + 16 * model_.spec().vocabulary + kScoreRows * kFloat * length;
  return {.parts = {{"allowance", process_bytes_},
                    {"scratch",
                     std::max(least_scratch, threads_ * scratch + file_buffers_ +
                                                 static_cast<int64_t>(tokens) * kHostBytesPerToken +
                                                 work.rollouts * rollout_bytes(work))}},
          .limit = limit_,
          .stated_limit = stated_limit_};
}

// What one batch of travelling tensors holds.
int64_t Planner::transfer_batch() const {
  return std::max(kTransferBytes,
                  transfer_bytes(widest_parameter() / kFloat, dtype_for(precision_)));
}

// The weights that a learner gathers for one stage and for the next, and the batches of arriving
// tensors. A batch of weights and one of partials may arrive at once, but never both for the
// embedding or the head. It is the most of any learner, so that one's limits cost all the same.
Workload::Transfers Planner::stage_transfers(const Options& options,
                                             const RankLayout& layout) const {
  if (layout.size() == 1) return {};
  // Apart from rank 0, which may serve, what learners gather repeats with their teams.
  const int64_t distinct = std::min(
      layout.learners().size(), 1 + std::lcm(layout.learner_parallel(), layout.sampler_parallel()));
  Workload::Transfers pairs;
  int64_t previous = 0;
  int64_t layer_batch = kTransferBytes;
  for (int64_t stage = Model::kEntry; stage <= model_.layers(); ++stage) {
    std::vector<int64_t> by_rank(distinct);
    for (const ParameterId id : model_.parameters_of(stage)) {
      const Parameter& p = model_.parameters()[id];
      if (!p.trained) continue;
      const int64_t bytes = stored_bytes(id, true);
      for (int64_t rank = 0; rank < distinct; ++rank) {
        if (layout.gathers(rank, id, false) ||
            (options.beta != 0 && layout.gathers(rank, id, true))) {
          by_rank[rank] += bytes;
        }
      }
      if (p.layer < 0) continue;
      layer_batch = std::max(layer_batch, transfer_bytes(p.size(), dtype_for(precision_)));
    }
    const int64_t gathered = std::ranges::max(by_rank);
    const int64_t pair = std::exchange(previous, gathered) + gathered;
    pairs.outer = std::max(pairs.outer, pair);
    if (stage < 0 || stage == model_.layers()) continue;
    pairs.inner = std::max(pairs.inner, stage == 0 ? gathered : pair);
  }
  return {pairs.inner + 2 * layer_batch, pairs.outer + transfer_batch() + layer_batch};
}

// Among ranks, a sampler builds the next version beside the live one. One process writes over it.
int64_t Planner::publication(const RankLayout& layout, int64_t rank) const {
  if (layout.size() == 1 || !(layout.samples(rank) || layout.serves(rank))) return 0;
  int64_t bytes = transfer_batch();
  for (const ParameterId id : model_.trained_parameters()) {
    if (layout.keeps(rank, id)) bytes += stored_bytes(id, true);
  }
  return bytes;
}

void Planner::add_training_state(const Options& options, const RankLayout& layout, int64_t rank,
                                 MemoryPlan& plan) const {
  int64_t owned = 0;
  int64_t lookups = 0;  // a tied embedding has a second gradient
  int64_t snapshots = 0;
  int64_t reference = 0;
  for (ParameterId id = 0; id < std::ssize(model_.parameters()); ++id) {
    const Parameter& p = model_.parameters()[id];
    if (layout.keeps(rank, id)) snapshots += stored_bytes(id, true);
    if (!p.trained || layout.owner(id) != rank) continue;
    owned += master_bytes(p);
    if (id == model_.tied_embedding()) lookups = master_bytes(p);
    if (options.beta != 0) reference += reference_bytes(id, layout);
  }
  plan.add_tensors("weights", owned);
  // A fixed reference is an old snapshot. One that moves is held in FP32 as well.
  plan.add_tensors("snapshots", snapshots + (options.sync_ref_model ? 0 : reference));
  if (options.sync_ref_model) plan.add_tensors("reference", reference + owned);
  plan.add_tensors("gradients", owned + lookups);
  plan.add_tensors("moments", 2 * owned);
  plan.optimizer = plan.part("gradients") + plan.part("moments");
}

MemoryPlan Planner::training(const Options& options, const Workload& work, const RankLayout& layout,
                             int64_t rank) const {
  MemoryPlan plan = start(work);
  add_training_state(options, layout, rank, plan);
  if (!layout.serves(rank)) {
    add_steps(options, work, layout, rank, plan);
    return plan;
  }
  // The service gets a share of the room, or its least if the steps do not fit beside that. Among
  // ranks a version is never written over, so a request may hold an old one into the next step.
  const int64_t sequences =
      std::max(kServedSequences, work.agent ? work.sampled_groups * work.generations : 0);
  const auto with_share = [&](int64_t room) {
    MemoryPlan shared = plan;
    add_service(options, sequences, room, publication(layout, rank), shared);
    add_steps(options, work, layout, rank, shared);
    return shared;
  };
  const MemoryPlan generous = with_share(plan.room() / (work.agent ? 2 : 4));
  return generous.fits() ? generous : with_share(0);
}

void Planner::add_service(const Options& options, int64_t sequences, int64_t room,
                          int64_t old_version, MemoryPlan& plan) const {
  const Workload work = serving_workload(options, sequences);
  const int64_t host =
      gpu_free_ ? 0 : kServerBytes + threads_ * kScoreRows * kFloat * work.prompt_length;
  const WorkLimits limits =
      Fitter(model_, costs_, overrides_of(options), work).serving(room - host - old_version);
  GeneratorLimits service = generator_limits(work, limits);
  service.lookahead = kServedLookahead;
  plan.service = service;
  plan.service_activations = MemoryPlan::with_gaps(costs_.sampling(work, limits));
  plan.add_tensors("serving",
                   costs_.kv_cache(work, limits) + plan.service_activations + old_version);
  for (auto& [name, bytes] : plan.parts) bytes += name == "scratch" ? host : 0;
}

void Planner::add_steps(const Options& options, const Workload& work, const RankLayout& layout,
                        int64_t rank, MemoryPlan& plan) const {
  Workload share = work;
  share.sharded = layout.size() > 1;
  share.sampled_groups = layout.samples(rank) && !work.agent
                             ? ceil_div(work.sampled_groups, layout.samplers().size())
                             : 0;
  share.learner_team = layout.learner_parallel();
  share.sampler_team = layout.sampler_parallel();
  if (layout.learns(rank)) share.transfers = stage_transfers(options, layout);
  const Fitter fitter(model_, costs_, overrides_of(options), share);
  // One process learns while the episodes of a later batch wait for their tools.
  const bool at_once =
      work.episodes && !work.agent && options.rollout_ahead > 0 && layout.size() == 1;
  int64_t learning = 0;
  if (layout.learns(rank)) {
    plan.limits =
        at_once ? fitter.learning_beside_sampler(plan.room()) : fitter.learning(plan.room());
    learning = std::max(costs_.learning(share, plan.limits), widest_parameter());
    // Only with memory that is left over, since it is worth less than tapes or large chunks.
    const int64_t overlapped = learning + costs_.widest_partials() + transfer_batch();
    plan.limits.overlaps_gradients = layout.learners().size() > 1 && overlapped <= plan.room();
    if (plan.limits.overlaps_gradients) learning = overlapped;
  } else {
    plan.limits = fitter.sampler_alone();
  }
  if (share.sampled_groups == 0) {
    plan.add_work(learning, 0, 0, publication(layout, rank));
    return;
  }
  plan.limits = fitter.with_sequences(plan.limits, plan.room() - (at_once ? learning : 0));
  plan.add_work(learning, costs_.sampling(share, plan.limits), costs_.kv_cache(share, plan.limits),
                publication(layout, rank), at_once);
}

MemoryPlan Planner::training(const Options& options, const Workload& work) const {
  return training(options, work, RankLayout(model_), 0);
}

MemoryPlan Planner::loading() const {
  MemoryPlan plan = start({});
  int64_t adapters = 0;
  int64_t snapshots = 0;
  for (ParameterId id = 0; id < std::ssize(model_.parameters()); ++id) {
    if (model_.parameters()[id].adapter) adapters += master_bytes(model_.parameters()[id]);
    snapshots += stored_bytes(id, false);
  }
  if (adapters > 0) plan.add_tensors("weights", adapters);
  plan.add_tensors("snapshots", snapshots);
  plan.add_work(widest_parameter(), 0, 0);
  return plan;
}

MemoryPlan Planner::serving(const Options& options) const {
  MemoryPlan plan = loading();
  add_service(options, kServedSequences, plan.room(), 0, plan);
  return plan;
}

MemoryPlan Planner::inference(Task task, const LimitOverrides& overrides, const Workload& work,
                              int64_t resident, const MemoryPlan& in_force) const {
  MemoryPlan plan = start(work, in_force.part("scratch"));
  plan.add_tensors("held", resident);
  const Fitter fitter(model_, costs_, overrides, work);
  WorkLimits& limits = plan.limits;
  if (task == Task::kScore) {
    limits = fitter.scoring(plan.room());
    plan.add_work(costs_.scoring(work, limits), 0, 0);
    return plan;
  }
  limits = fitter.generation(plan.room());
  plan.add_work(0, costs_.sampling(work, limits), costs_.kv_cache(work, limits));
  return plan;
}

}  // namespace zerodrift
