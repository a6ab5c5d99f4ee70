#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace zerodrift {

// The cpu kernels as compiled for one instruction set.
struct CpuTarget {
  std::string name;
  std::shared_ptr<Device> (*make)(int threads, Arithmetic arithmetic);
};

// Those that this machine runs, best first.
std::vector<CpuTarget> cpu_targets();

}  // namespace zerodrift
