#pragma once

#include <string>
#include <vector>

#include "train/checkpoint.h"
#include "train/run_folder.h"

namespace zerodrift {

// How what a run's folder holds stands to a checkpoint, which may lie anywhere. Contents decide,
// not places: a copy of a checkpoint is as good as the original.
class Lineage {
 public:
  // Changes nothing.
  Lineage(const RunFolder& folder, const Checkpoint& checkpoint);

  // The checkpoint lies in the folder.
  bool at_home() const { return at_home_; }
  // Whether the folder holds the checkpoint's own run, at whatever step.
  bool related() const { return related_; }

  // Leaves the folder as the run had it at the checkpoint's step, and sets aside the models that
  // came later. Returns what to tell the user.
  std::vector<std::string> rewind(bool steps_left) const;

 private:
  const RunFolder& folder_;
  int64_t step_;
  Path origin_;  // the folder that the checkpoint lies in
  bool at_home_;
  bool related_ = false;
  bool logs_from_origin_ = false;
  bool parted_ = false;   // the folder's logs have steps that the checkpoint's history has not
  int64_t shared_steps_;  // that the folder's history and the checkpoint's have in common
};

}  // namespace zerodrift
