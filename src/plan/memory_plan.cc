#include "plan/memory_plan.h"

#include <algorithm>

#include "base/text.h"

namespace zerodrift {
namespace {

// The arena leaves gaps between tensors of different sizes: a byte for this many.
constexpr int64_t kBytesPerGap = 16;

}  // namespace

void MemoryPlan::add_tensors(const char* name, int64_t bytes) {
  parts.emplace_back(name, bytes);
  tensor_peak += bytes;
}

void MemoryPlan::add_work(int64_t sweep, int64_t sampling, int64_t kv_cache, int64_t publication) {
  const int64_t most = std::max({sweep, sampling + kv_cache, publication});
  const int64_t widest = std::max(sweep, sampling);
  activations = sweep;
  if (publication > 0) parts.emplace_back("publication", publication);
  parts.insert(parts.end(), {{"activations", widest},
                             {"kv_cache", kv_cache},
                             {"reused", most - widest - kv_cache - publication},
                             {"gaps", most / kBytesPerGap}});
  tensor_peak += most;
}

int64_t MemoryPlan::room() const { return (limit - peak()) / (kBytesPerGap + 1) * kBytesPerGap; }

int64_t MemoryPlan::peak() const {
  int64_t sum = 0;
  for (const auto& [name, bytes] : parts) sum += bytes;
  return sum;
}

void MemoryPlan::check() const {
  if (!fits()) {
    fail("this needs at least {} of memory (max_memory {}MiB), but {} {}", format_bytes(peak()),
         ceil_div(peak(), kMiB) + 1,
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

}  // namespace zerodrift
