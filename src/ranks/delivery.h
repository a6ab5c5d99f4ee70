#pragma once

#include <functional>
#include <span>

#include "comm/team.h"
#include "plan/rank_layout.h"

namespace zerodrift {

// Streams parameters from their owners to the ranks that want them, in bounded batches. Every
// owner and every receiver runs it with the same ids and the same `wants`.
struct Delivery {
  std::function<bool(int rank, ParameterId)> wants;
  std::function<Tensor(ParameterId)> source;  // asked on the owner
  std::function<void(std::span<const ParameterId>, std::span<const Tensor>)> install;

  void run(std::span<const ParameterId> ids, int rank, const RankLayout& layout,
           const Parameters& parameters, Device& device, Courier& courier) const;
};

}  // namespace zerodrift
