// The files of a checkpoint that each learner writes for itself.
#pragma once

#include <string>
#include <vector>

#include "executor/worker_context.h"

namespace zerodrift {

struct FileDigest {
  std::string name;
  Digest digest;
};

struct WrittenFiles {
  TensorIndex index;
  std::vector<FileDigest> digests;
};

// Reads the files back for their digests, which spares rank 0 reading all that the ranks write.
WrittenFiles with_digests(const Path& folder, TensorIndex index);

// Collective among the learners. Writes this rank's shard of an ordinary model in FP32. A tensor in
// a file goes to the learner that owns it; one that several own, such as a stack of experts, goes
// to the learner with least to write. A failure to write leaves no other rank waiting.
TensorIndex write_model_shard(const WorkerContext& context, const MasterWeights& master,
                              const Path& folder);

}  // namespace zerodrift
