#include "plan/planner.h"

#include <algorithm>

#include "base/machine.h"
#include "model/adapter_files.h"
#include "plan/fitter.h"
#include "policy/policy_store.h"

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

// Every rollout that is held has, for each completion, its ids, log-probs and rewards, and its text
// with the prompt's.
int64_t rollout_bytes(const Workload& work) {
  return work.sampled_groups * work.generations *
         (512 + 24 * (work.prompt_length + work.completion_length));
}

}  // namespace

Planner::Planner(const Model& model, const Device& device, const Options& options,
                 const Path& folder, int64_t processes)
    : model_(model),
      device_(device),
      costs_(model),
      precision_(precision_of(options.dtype)),
      stored_narrow_(folder.empty() ? std::vector<bool>(model.parameters().size())
                                    : stored_in_bfloat16(model, folder)),
      threads_(options.threads.value_or(usable_cpus())),
      gpu_free_(device.own_free_memory()),
      process_bytes_(
          std::max(kLeastAllowance, round_up(resident_memory() + kProcessGrowth, 32 * kMiB))),
      limit_(options.max_memory.value_or(
          gpu_free_.value_or(resident_memory() + free_memory() / processes / 16 * 15))),
      stated_limit_(options.max_memory.has_value()) {
  // An adapter's tensor is read and written whole, and reordered in a second buffer.
  for (const StoredTensor& tensor : adapter_tensors(model)) {
    adapter_buffers_ = std::max(adapter_buffers_, 2 * element_count(tensor.shape) * kFloat);
  }
}

int64_t Planner::trained_bytes() const {
  int64_t bytes = 0;
  for (const Parameter& p : model_.parameters()) {
    if (p.trained) bytes += round_up(p.size() * kFloat, Arena::kAlignment);
  }
  return bytes;
}

// What no update will change keeps the precision that it is stored in.
int64_t Planner::weight_bytes(ParameterId id, bool training) const {
  const Parameter& p = model_.parameters()[id];
  const Precision mode =
      stored_narrow_[id] && !(training && p.trained) ? Precision::kBfloat16 : precision_;
  return round_up(p.is_matrix() ? device_.packed_bytes(p.rows, p.cols, packed_precision(p, mode))
                                : p.size() * kFloat,
                  Arena::kAlignment);
}

// Of the trained parameters, or of the others.
int64_t Planner::snapshot_bytes(bool trained, bool training) const {
  int64_t bytes = 0;
  for (ParameterId id = 0; id < std::ssize(model_.parameters()); ++id) {
    if (model_.parameters()[id].trained == trained) bytes += weight_bytes(id, training);
  }
  return bytes;
}

// Loading, and checking a checkpoint, hold one parameter at a time in FP32.
int64_t Planner::widest_parameter() const {
  int64_t widest = 0;
  for (const Parameter& p : model_.parameters()) widest = std::max(widest, p.size() * kFloat);
  return widest;
}

MemoryPlan Planner::start(const Workload& work) const {
  const double tokens =
      static_cast<double>(work.sampled_groups) * static_cast<double>(work.group_rows());
  if (tokens > 0x1p31) {
    fail("a rollout of {} groups of {} tokens passes the limit of 2^31 tokens", work.sampled_groups,
         work.group_rows());
  }
  if (gpu_free_) {
    return {.parts = {{"allowance", kGpuAllowance}},
            .limit = limit_,
            .stated_limit = stated_limit_,
            .on_gpu = true};
  }
  // A thread holds the largest of: matmul blocks, a row of weights and ranks over the vocabulary,
  // and a few rows of attention scores.
  const int64_t length = work.prompt_length + work.completion_length;
  const int64_t scratch = 2 * kMiB + 16 * model_.spec().vocabulary + 56 * kFloat * length;
  return {.parts = {{"allowance", process_bytes_},
                    {"scratch", threads_ * scratch + adapter_buffers_ +
                                    static_cast<int64_t>(tokens) * kHostBytesPerToken +
                                    work.rollouts * rollout_bytes(work)}},
          .limit = limit_,
          .stated_limit = stated_limit_};
}

MemoryPlan Planner::training(const Options& options, const Workload& work) const {
  MemoryPlan plan = start(work);
  const int64_t trained = trained_bytes();
  const Parameter& embedding = model_.parameters()[model_.embedding()];
  const int64_t lookups = model_.spec().tied && embedding.trained ? embedding.size() * kFloat : 0;
  plan.add_tensors("weights", trained);
  plan.add_tensors("snapshots", snapshot_bytes(false, true) +
                                    (options.beta != 0 ? 2 : 1) * snapshot_bytes(true, true));
  plan.add_tensors("gradients", trained + lookups);
  plan.add_tensors("moments", 2 * trained);

  const Fitter fitter(model_, costs_, options, work);
  plan.limits = fitter.with_sequences(fitter.learning(plan.room()), plan.room());
  plan.add_work(std::max(costs_.learning(work, plan.limits), widest_parameter()),
                costs_.sampling(work, plan.limits), costs_.kv_cache(plan.limits.kv_pages));
  return plan;
}

// The weights that a learner gathers for its widest stage, and one batch of arriving tensors.
int64_t Planner::stage_transfers(const Options& options, const RankLayout& layout,
                                 int64_t rank) const {
  const Parameters& parameters = model_.parameters();
  std::vector<int64_t> gathered(model_.layers() + 1);  // the last is for all outside the layers
  int64_t widest_outside = 0;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Parameter& p = parameters[id];
    if (!p.trained || !layout.learns_with(rank, id) ||
        (layout.keeps(rank, id) && options.beta == 0))
      continue;
    if (id == model_.embedding() || id == model_.head()) {
      widest_outside = weight_bytes(id, true);
    } else {
      gathered[p.layer >= 0 ? p.layer : model_.layers()] += weight_bytes(id, true);
    }
  }
  gathered.back() += widest_outside;
  return *std::max_element(gathered.begin(), gathered.end()) +
         std::max(kTransferBytes, widest_parameter());
}

MemoryPlan Planner::training(const Options& options, const Workload& work, const RankLayout& layout,
                             int64_t rank) const {
  if (layout.size() == 1) return training(options, work);
  MemoryPlan plan = start(work);
  int64_t owned = 0;
  int64_t lookups = 0;
  int64_t kept = 0;
  int64_t published = 0;
  for (ParameterId id = 0; id < std::ssize(model_.parameters()); ++id) {
    const Parameter& p = model_.parameters()[id];
    const int64_t bytes =
        p.trained && layout.owner(id) == rank ? round_up(p.size() * kFloat, Arena::kAlignment) : 0;
    owned += bytes;
    if (id == model_.tied_embedding()) lookups = bytes;
    if (layout.keeps(rank, id)) kept += weight_bytes(id, true);
    if (layout.keeps(rank, id) && p.trained) published += weight_bytes(id, true);
  }
  plan.add_tensors("weights", options.beta != 0 ? 2 * owned : owned);
  plan.add_tensors("snapshots", kept);
  plan.add_tensors("gradients", owned + lookups);
  plan.add_tensors("moments", 2 * owned);

  Workload share = work;
  share.groups = 1;
  share.sampled_groups =
      layout.samples(rank) ? ceil_div(work.sampled_groups, layout.samplers().size()) : 0;
  share.sharded = true;
  share.learner_team = layout.learner_parallel();
  share.sampler_team = layout.sampler_parallel();
  const Fitter fitter(model_, costs_, options, share);
  int64_t learning = 0;
  if (layout.learns(rank)) {
    const int64_t transfers = stage_transfers(options, layout, rank);
    plan.limits = fitter.learning(plan.room() - transfers);
    learning = costs_.learning(share, plan.limits) + transfers;
  } else {
    plan.limits = fitter.sampler_alone();
  }
  if (!layout.samples(rank)) {
    plan.add_work(learning, 0, 0);
    return plan;
  }
  plan.limits = fitter.with_sequences(plan.limits, plan.room());
  plan.add_work(learning, costs_.sampling(share, plan.limits),
                costs_.kv_cache(plan.limits.kv_pages),
                published + std::max(kTransferBytes, widest_parameter()));
  return plan;
}

MemoryPlan Planner::loading() const {
  MemoryPlan plan = start({});
  if (model_.adapters()) plan.add_tensors("weights", trained_bytes());
  plan.add_tensors("snapshots", snapshot_bytes(false, false) + snapshot_bytes(true, false));
  plan.add_work(widest_parameter(), 0, 0);
  return plan;
}

MemoryPlan Planner::inference(Task task, const Options& options, const Workload& work,
                              int64_t held) const {
  MemoryPlan plan = start(work);
  plan.add_tensors("held", held);
  const Fitter fitter(model_, costs_, options, work);
  WorkLimits& limits = plan.limits;
  if (task == Task::kScore) {
    limits = fitter.scoring(plan.room());
    plan.add_work(costs_.scoring(work, limits), 0, 0);
    return plan;
  }
  limits = fitter.generation(plan.room());
  plan.add_work(0, costs_.sampling(work, limits), costs_.kv_cache(limits.kv_pages));
  return plan;
}

}  // namespace zerodrift
