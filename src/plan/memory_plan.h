#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "generate/request.h"
#include "policy/runtime.h"

namespace zerodrift {

// What a piece of work will hold, part by part, and the limits under which it does.
struct MemoryPlan {
  WorkLimits limits;
  std::vector<std::pair<std::string, int64_t>> parts;  // they add up to the peak
  int64_t tensor_peak = 0;  // the part of the peak that the device allocates
  int64_t limit = 0;        // max_memory, or what the machine has free
  bool stated_limit = false;
  bool on_gpu = false;  // all of it is the GPU's memory, and the host's is not planned
  // The bytes of a run's optimizer state, and of its two phases.
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t sampling = 0;
  // Of the service, if this rank has one. It holds its cache, and these bytes are kept for its
  // steps.
  std::optional<GeneratorLimits> service;
  int64_t service_activations = 0;

  // With the space that the arena leaves between tensors.
  static int64_t with_gaps(int64_t bytes);

  // Tensors that are held throughout.
  void add_tensors(const char* name, int64_t bytes);
  // The phases of a step, which take turns and so use the same memory, unless they are `at_once`.
  void add_work(int64_t learning, int64_t generating, int64_t kv_cache, int64_t publication = 0,
                bool at_once = false);
  // What add_work may still be given.
  int64_t room() const;

  // 0 if there is no such part.
  int64_t part(const std::string& name) const;
  // What the process holds besides tensors.
  int64_t untracked() const { return part("allowance") + part("scratch"); }
  // Of the process. If it does not fit, this is the least that would do.
  int64_t peak() const;
  bool fits() const { return peak() <= limit; }
  // Throws InputError, ending with `advice`, if it does not fit.
  void check(const std::string& advice = "") const;
  // Checks, and then holds the device to a stated limit.
  void enforce(Device& device) const;
};

}  // namespace zerodrift
