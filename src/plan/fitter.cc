#include "plan/fitter.h"

#include <algorithm>
#include <optional>

namespace zerodrift {
namespace {

// Past these, more rows at once gain no speed. Each expert sees only a share of them.
constexpr int64_t kUsefulDenseRows = 1024;
constexpr int64_t kUsefulRows = 4096;
constexpr int64_t kLargestChunk = 8192;
constexpr int64_t kUsefulHeadRows = 512;
constexpr int64_t kUsefulSequences = 512;

WorkLimits rows_at_once(int64_t rows) {
  return {.chunk_rows = round_up(rows, kQueryTile), .head_rows = round_up(rows, kQueryTile)};
}

}  // namespace

// From the fastest to the smallest.
std::vector<int64_t> Fitter::chunk_sizes() const {
  if (overrides_.micro_batch_tokens) return {*overrides_.micro_batch_tokens};
  std::vector<int64_t> chunks;
  const int64_t useful = model_.spec().experts() > 0 ? kUsefulRows : kUsefulDenseRows;
  for (int64_t packs = std::min(work_.packs(), useful / work_.pack_rows()); packs > 1; packs /= 2) {
    chunks.push_back(packs * work_.pack_rows());
  }
  for (int64_t rows = std::min(work_.pack_rows(), kLargestChunk); rows > 0; rows /= 2) {
    chunks.push_back(rows);
    if (rows <= kQueryTile) break;
  }
  return chunks;
}

// Gives up speed a step at a time, the cheapest first.
WorkLimits Fitter::micro_batches(int64_t room, bool learns) const {
  const auto cost = [&](const WorkLimits& limits) {
    if (!learns) return costs_.scoring(work_, limits);
    if (work_.sampled_groups == 0) return costs_.learning(work_, limits);
    // The sampler shares these limits, and must fit at least one sequence under them.
    WorkLimits one_sequence = limits;
    one_sequence.kv_pages = work_.sampler_pages(1, 1);
    return std::max(costs_.learning(work_, limits), sampler_bytes(one_sequence));
  };
  const int64_t most_taped =
      overrides_.gradient_checkpointing == true || !learns ? 0 : model_.layers();
  const int64_t least_taped = overrides_.gradient_checkpointing == false ? most_taped : 0;
  std::optional<WorkLimits> smallest;
  for (const int64_t chunk : chunk_sizes()) {
    WorkLimits limits{
        .chunk_rows = round_up(chunk, kQueryTile),
        .merged_packs = std::max<int64_t>(1, round_up(chunk, kQueryTile) / work_.pack_rows())};
    // Merging packs is worth less than keeping tapes.
    const bool merging = limits.merged_packs > 1 && !overrides_.micro_batch_tokens;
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

int64_t Fitter::sampler_bytes(const WorkLimits& limits) const {
  return costs_.sampling(work_, limits) + costs_.kv_cache(work_, limits);
}

WorkLimits Fitter::with_sequences(WorkLimits limits, int64_t room) const {
  int64_t sequences = std::min({overrides_.max_running_sequences.value_or(kUsefulSequences),
                                work_.sampled_groups * work_.generations, limits.chunk_rows});
  for (;; sequences = sequences * 7 / 8) {
    // The running sequences may straddle one more prompt than they fill.
    const int64_t prompts =
        std::min({ceil_div(sequences, work_.generations) + 1, sequences, work_.sampled_groups});
    limits.running_sequences = sequences;
    limits.kv_pages = work_.sampler_pages(prompts, sequences);
    if (sampler_bytes(limits) <= room || sequences <= 1) break;
  }
  return work_.episodes ? with_parked(limits, room) : limits;
}

void Fitter::grow(const WorkLimits& limits, int64_t& value, int64_t wanted, int64_t room) const {
  const int64_t least = value;
  value = std::max(wanted, least);
  while (value > least && sampler_bytes(limits) > room) value = least + (value - least) / 2;
}

// Lets episodes keep their state while they wait. Slots come before pages, as most episodes fill
// far fewer pages than they may.
WorkLimits Fitter::with_parked(WorkLimits limits, int64_t room) const {
  const int64_t all = work_.sampled_groups * work_.generations;
  grow(limits, limits.parked_sequences, all - limits.running_sequences, room);
  grow(limits, limits.kv_pages, work_.sampler_pages(work_.sampled_groups, all), room);
  return limits;
}

// The sampler gets what it can use, up to half. The learner's rows are the sampler's too, so if
// even one sequence does not fit beside it, it tries again with less.
WorkLimits Fitter::learning_beside_sampler(int64_t room) const {
  const int64_t wanted = sampler_bytes(with_sequences(learning(room), room / 2));
  for (int64_t share = room - wanted;; share /= 2) {
    const WorkLimits limits = learning(share);
    const int64_t both = costs_.learning(work_, limits) + sampler_bytes(with_sequences(limits, 0));
    if (both <= room || share <= 0) return limits;
  }
}

WorkLimits Fitter::generation(int64_t room) const {
  for (int64_t rows = overrides_.micro_batch_tokens.value_or(kUsefulDenseRows);; rows /= 2) {
    const WorkLimits limits = with_sequences(rows_at_once(rows), room);
    if (sampler_bytes(limits) <= room || rows <= kQueryTile || overrides_.micro_batch_tokens) {
      return limits;
    }
  }
}

WorkLimits Fitter::serving(int64_t room) const {
  WorkLimits limits = sampler_alone();
  limits.running_sequences = std::min(work_.sampled_groups, limits.chunk_rows);
  limits.kv_pages = work_.sampler_pages(1, 1);
  while (sampler_bytes(limits) > room) {
    if (!overrides_.micro_batch_tokens &&
        limits.chunk_rows / 2 >= std::max(kQueryTile, limits.running_sequences)) {
      limits.chunk_rows /= 2;
    } else if (limits.running_sequences > 1) {
      limits.running_sequences /= 2;
    } else {
      return limits;
    }
  }
  grow(limits, limits.kv_pages,
       work_.sampler_pages(limits.running_sequences, limits.running_sequences), room);
  return limits;
}

WorkLimits Fitter::sampler_alone() const {
  return rows_at_once(overrides_.micro_batch_tokens.value_or(kUsefulSequences));
}

}  // namespace zerodrift
