#include "plan/planner.h"

#include <algorithm>

#include "base/machine.h"
#include "base/text.h"
#include "model/adapter_files.h"
#include "policy/policy_store.h"

namespace zerodrift {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kLongestPrompt = int64_t{1} << 24;

// For Python, the tokenizer and the data: this much, or what the process holds and some growth,
// rounded up so that the next start of the same run most likely plans alike.
constexpr int64_t kLeastAllowance = 256 * kMiB;
constexpr int64_t kProcessGrowth = 96 * kMiB;
// On a GPU: the driver's context and kernels, and what the allocator's pool holds besides tensors.
constexpr int64_t kGpuAllowance = 1024 * kMiB;
// Rollouts, their JSON and the learner's indices, on the host.
constexpr int64_t kHostBytesPerToken = 192;

// Past these, more rows at once gain no speed. Each expert sees only a share of them.
constexpr int64_t kUsefulDenseRows = 1024;
constexpr int64_t kUsefulRows = 4096;
constexpr int64_t kLargestChunk = 8192;
constexpr int64_t kUsefulHeadRows = 512;
constexpr int64_t kUsefulSequences = 512;

// The arena leaves gaps between tensors of different sizes.
int64_t gaps(int64_t activations) { return activations / 16; }

int64_t total(const MemoryPlan& plan) {
  int64_t sum = 0;
  for (const auto& [name, bytes] : plan.parts) sum += bytes;
  return sum;
}

// What activations may take, with their gaps.
int64_t room_in(const MemoryPlan& plan) { return (plan.limit - total(plan)) / 17 * 16; }

void add_work(MemoryPlan& plan, int64_t activations, int64_t sampling, int64_t kv_cache,
              int64_t publication = 0) {
  // The phases take turns, so they use the same memory.
  const int64_t most = std::max({activations, sampling + kv_cache, publication});
  plan.activations = activations;
  if (publication > 0) plan.parts.emplace_back("publication", publication);
  activations = std::max(activations, sampling);
  plan.parts.insert(plan.parts.end(), {{"activations", activations},
                                       {"kv_cache", kv_cache},
                                       {"reused", most - activations - kv_cache - publication},
                                       {"gaps", gaps(most)}});
  plan.peak = total(plan);
  plan.tensor_peak += most;
}

void add_tensors(MemoryPlan& plan, const char* name, int64_t bytes) {
  plan.parts.emplace_back(name, bytes);
  plan.tensor_peak += bytes;
}

}  // namespace

void MemoryPlan::check() const {
  if (!fits()) {
    fail("this needs at least {} of memory (max_memory {}MiB), but {} {}", format_bytes(peak),
         ceil_div(peak, kMiB) + 1,
         stated_limit ? "max_memory is"
         : on_gpu     ? "the GPU has only"
                      : "the machine has only",
         format_bytes(limit));
  }
}

void MemoryPlan::enforce(Device& device) const {
  check();
  int64_t outside = 0;
  for (const auto& [name, bytes] : parts)
    outside += name == "allowance" || name == "scratch" ? bytes : 0;
  if (stated_limit) device.limit_memory(limit - outside);
}

Workload training_workload(const Options& options, int64_t prompt_length) {
  if (prompt_length < 1 || prompt_length > kLongestPrompt) {
    fail("the prompt length is {}, but must be from 1 to {}", prompt_length, kLongestPrompt);
  }
  return {.prompt_length = prompt_length,
          .completion_length = options.max_completion_length,
          .generations = options.num_generations,
          .groups = options.prompts_per_step,
          .sampled_groups = options.prompts_per_step * options.rollout_slices,
          .narrow = options.dtype == "bfloat16",
          .balanced = options.router_aux_loss_coef != 0};
}

Workload checked_workload(std::span<const Group> groups, const ModelSpec& spec,
                          const Filter& filter) {
  Workload work{.groups = std::max<int64_t>(1, std::ssize(groups))};
  for (size_t g = 0; g < groups.size(); ++g) {
    check_prompt(groups[g].prompt, spec, fmt::format("prompt {}", g));
    work.prompt_length = std::max(work.prompt_length, std::ssize(groups[g].prompt));
    work.generations = std::max(work.generations, std::ssize(groups[g].completions));
    for (const Completion& completion : groups[g].completions) {
      work.completion_length = std::max(work.completion_length, std::ssize(completion.tokens));
      for (const int32_t token : completion.tokens) {
        if (token >= 0 && token < filter.vocabulary) continue;
        fail("a completion of prompt {} holds the token {}, but only 0 to {} can be sampled", g,
             token, filter.vocabulary - 1);
      }
    }
  }
  return work;
}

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
                                    static_cast<int64_t>(tokens) * kHostBytesPerToken}},
          .limit = limit_,
          .stated_limit = stated_limit_};
}

// Gives up speed a step at a time, the cheapest first, until the sweep fits. If it never does, the
// result is the limits that take least memory.
WorkLimits Planner::fit_sweep(const Options& options, const Workload& work, int64_t room,
                              bool learning) const {
  const auto cost = [&](const WorkLimits& limits) {
    if (!learning) return costs_.scoring(work, limits);
    if (work.sampled_groups == 0) return costs_.learning(work, limits);
    // The sampler shares these limits, and must fit at least one sequence under them.
    return std::max(costs_.learning(work, limits),
                    costs_.sampling(work, limits) + costs_.kv_cache(work.sampler_pages(1, 1)));
  };
  std::vector<int64_t> chunks;
  if (options.micro_batch_tokens) {
    chunks = {*options.micro_batch_tokens};
  } else {
    const int64_t useful = model_.spec().moe.router.experts > 0 ? kUsefulRows : kUsefulDenseRows;
    for (int64_t groups = std::min(work.groups, useful / work.group_rows()); groups > 1;
         groups /= 2) {
      chunks.push_back(groups * work.group_rows());
    }
    for (int64_t rows = std::min(work.group_rows(), kLargestChunk); rows > 0; rows /= 2) {
      chunks.push_back(rows);
      if (rows <= kQueryTile) break;
    }
  }

  const int64_t most_taped =
      options.gradient_checkpointing == true || !learning ? 0 : model_.layers();
  const int64_t least_taped = options.gradient_checkpointing == false ? most_taped : 0;
  std::optional<WorkLimits> smallest;
  for (const int64_t chunk : chunks) {
    WorkLimits limits{
        .chunk_rows = round_up(chunk, kQueryTile),
        .merged_groups = std::max<int64_t>(1, round_up(chunk, kQueryTile) / work.group_rows())};
    // Merging groups is worth less than keeping tapes.
    const bool merging = limits.merged_groups > 1 && !options.micro_batch_tokens;
    for (limits.taped_layers = most_taped;
         limits.taped_layers >= (merging ? most_taped : least_taped); --limits.taped_layers) {
      // Thin head chunks are slow, so they are tried only once everything is recomputed.
      const int64_t thinnest =
          limits.taped_layers == least_taped && !merging ? kQueryTile : kChainLength;
      limits.head_rows = std::min(limits.chunk_rows, kUsefulHeadRows);
      for (;; limits.head_rows /= 2) {
        if (cost(limits) <= room) return limits;
        if (!smallest || cost(limits) < cost(*smallest)) smallest = limits;
        if (limits.head_rows / 2 < thinnest) break;
      }
    }
  }
  return smallest.value_or(WorkLimits());
}

// Runs as many sequences as have pages, and at least one.
void Planner::fit_sampler(const Options& options, const Workload& work, int64_t room,
                          WorkLimits& limits) const {
  const auto run = [&](int64_t sequences) {
    limits.running_sequences = sequences;
    // The running sequences may straddle one more prompt than they fill.
    const int64_t prompts =
        std::min({ceil_div(sequences, work.generations) + 1, sequences, work.sampled_groups});
    limits.kv_pages = work.sampler_pages(prompts, sequences);
    return costs_.sampling(work, limits) + costs_.kv_cache(limits.kv_pages) <= room;
  };
  int64_t sequences = std::min({options.max_running_sequences.value_or(kUsefulSequences),
                                work.sampled_groups * work.generations, limits.chunk_rows});
  while (!run(sequences) && sequences > 1) sequences = sequences * 7 / 8;
}

MemoryPlan Planner::training(const Options& options, const Workload& work) const {
  MemoryPlan plan = start(work);
  const int64_t trained = trained_bytes();
  const Parameter& embedding = model_.parameters()[model_.embedding()];
  const int64_t lookups = model_.spec().tied && embedding.trained ? embedding.size() * kFloat : 0;
  add_tensors(plan, "weights", trained);
  add_tensors(
      plan, "snapshots",
      snapshot_bytes(false, true) + (options.beta != 0 ? 2 : 1) * snapshot_bytes(true, true));
  add_tensors(plan, "gradients", trained + lookups);
  add_tensors(plan, "moments", 2 * trained);

  plan.limits = fit_sweep(options, work, room_in(plan), true);
  fit_sampler(options, work, room_in(plan), plan.limits);
  add_work(plan, std::max(costs_.learning(work, plan.limits), widest_parameter()),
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
  add_tensors(plan, "weights", options.beta != 0 ? 2 * owned : owned);
  add_tensors(plan, "snapshots", kept);
  add_tensors(plan, "gradients", owned + lookups);
  add_tensors(plan, "moments", 2 * owned);

  Workload share = work;
  share.groups = 1;
  share.sampled_groups =
      layout.samples(rank) ? ceil_div(work.sampled_groups, layout.samplers().size()) : 0;
  share.sharded = true;
  share.learner_team = layout.learner_parallel();
  share.sampler_team = layout.sampler_parallel();
  int64_t learning = 0;
  if (layout.learns(rank)) {
    const int64_t transfers = stage_transfers(options, layout, rank);
    plan.limits = fit_sweep(options, share, room_in(plan) - transfers, true);
    learning = costs_.learning(share, plan.limits) + transfers;
  } else {
    const int64_t rows =
        round_up(options.micro_batch_tokens.value_or(kUsefulSequences), kQueryTile);
    plan.limits = {.chunk_rows = rows, .head_rows = rows};
  }
  if (!layout.samples(rank)) {
    add_work(plan, learning, 0, 0);
    return plan;
  }
  fit_sampler(options, share, room_in(plan), plan.limits);
  add_work(plan, learning, costs_.sampling(share, plan.limits),
           costs_.kv_cache(plan.limits.kv_pages),
           published + std::max(kTransferBytes, widest_parameter()));
  return plan;
}

MemoryPlan Planner::loading() const {
  MemoryPlan plan = start({});
  if (model_.adapters()) add_tensors(plan, "weights", trained_bytes());
  add_tensors(plan, "snapshots", snapshot_bytes(false, false) + snapshot_bytes(true, false));
  add_work(plan, widest_parameter(), 0, 0);
  return plan;
}

MemoryPlan Planner::inference(Task task, const Options& options, const Workload& work,
                              int64_t held) const {
  MemoryPlan plan = start(work);
  add_tensors(plan, "held", held);
  WorkLimits& limits = plan.limits;
  if (task == Task::kScore) {
    limits = fit_sweep(options, work, room_in(plan), false);
    add_work(plan, costs_.scoring(work, limits), 0, 0);
    return plan;
  }
  for (int64_t rows = options.micro_batch_tokens.value_or(kUsefulDenseRows);; rows /= 2) {
    limits = {.chunk_rows = round_up(rows, kQueryTile), .head_rows = round_up(rows, kQueryTile)};
    fit_sampler(options, work, room_in(plan), limits);
    const bool fits =
        costs_.sampling(work, limits) + costs_.kv_cache(limits.kv_pages) <= room_in(plan);
    if (fits || rows <= kQueryTile || options.micro_batch_tokens) break;
  }
  add_work(plan, 0, costs_.sampling(work, limits), costs_.kv_cache(limits.kv_pages));
  return plan;
}

}  // namespace zerodrift
