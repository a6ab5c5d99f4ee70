#pragma once

#include <future>
#include <utility>

#include "base/float_mode.h"
#include "comm/communicator.h"

namespace zerodrift {

// Runs collective `work` on a thread of its own. If it throws, the job ends at once: other ranks
// wait for that thread, and the one that would take its result may be waiting for them.
template <class Work>
auto in_background(Communicator& communicator, Work work) {
  return std::async(std::launch::async, [&communicator, work = std::move(work)]() mutable {
    const StandardFloatMode mode;
    try {
      return work();
    } catch (const std::exception& error) {
      communicator.abort(error.what());
      throw;  // not reached, which the compiler cannot see through a virtual call
    }
  });
}

}  // namespace zerodrift
