#pragma once

#include <optional>
#include <span>
#include <string>

#include "sequence/trajectory.h"

namespace zerodrift {

// Where two runs, or a run and its replay, first differ.
struct Parting {
  std::string what;
  std::string detail;
};

// Compares what the logs hold of two batches.
std::optional<Parting> compare_groups(std::span<const TrajectoryGroup> first,
                                      std::span<const TrajectoryGroup> second);

}  // namespace zerodrift
