// One launch for all the scans of a call.
#pragma once

#include "kernels/arguments.h"
#include "kernels/cuda/launch.h"

namespace zerodrift::gpu {

struct ScanView {
  Range rows;
  const float* before;
  float* after;
  float* gradient;
};

// blocks(scan) is the number of blocks that it gets.
template <class Blocks>
JobList<ScanView> scan_jobs(std::span<const Scan> scans, const Blocks& blocks) {
  JobList<ScanView> jobs;
  for (const Scan& scan : scans) {
    jobs.add({scan.rows, scan.before.data(), scan.after.data(), scan.gradient.data()},
             blocks(scan));
  }
  return jobs;
}

}  // namespace zerodrift::gpu
