#include "plan/memory_plan.h"

#include <algorithm>

#include "base/check.h"
#include "base/text.h"

namespace zerodrift {
namespace {

// The arena leaves gaps between tensors of different sizes: a byte for this many.
constexpr int64_t kBytesPerGap = 16;

}  // namespace

int64_t MemoryPlan::with_gaps(int64_t bytes) { return bytes + bytes / kBytesPerGap; }

void MemoryPlan::add_tensors(const char* name, int64_t bytes) {
  parts.emplace_back(name, bytes);
  tensor_peak += bytes;
}

void MemoryPlan::add_work(int64_t learning, int64_t generating, int64_t kv_cache,
                          int64_t publication, bool at_once) {
  activations = learning;
  sampling = generating + kv_cache;
  const int64_t most =
      at_once ? activations + sampling : std::max({activations, sampling, publication});
  const int64_t widest = at_once ? learning + generating : std::max(learning, generating);
  ZD_CHECK(!at_once || publication == 0);
  if (publication > 0) parts.emplace_back("publication", publication);
  parts.insert(parts.end(), {{"activations", widest},
                             {"kv_cache", kv_cache},
                             {"reused", most - widest - kv_cache - publication},
                             {"gaps", most / kBytesPerGap}});
  tensor_peak += most;
}

int64_t MemoryPlan::room() const { return (limit - peak()) / (kBytesPerGap + 1) * kBytesPerGap; }

int64_t MemoryPlan::part(const std::string& name) const {
  for (const auto& [own, bytes] : parts) {
    if (own == name) return bytes;
  }
  return 0;
}

int64_t MemoryPlan::peak() const {
  int64_t sum = 0;
  for (const auto& [name, bytes] : parts) sum += bytes;
  return sum;
}

void MemoryPlan::check(const std::string& advice) const {
  if (!fits()) {
    fail("this needs at least {} of memory (max_memory {}MiB), but {} {}{}{}", format_bytes(peak()),
         ceil_div(peak(), kMiB) + 1,
         stated_limit ? "max_memory is"
         : on_gpu     ? "the GPU has only"
                      : "the machine has only",
         format_bytes(limit),
         stated_limit || on_gpu ? "" : " free, within any cgroup's limit and ulimit -v", advice);
  }
}

void MemoryPlan::enforce(Device& device) const {
  check();
  if (stated_limit) device.limit_memory(limit - untracked());
}

}  // namespace zerodrift
