// What the executor asks of workers, and what they reply. In one process these are passed by
// reference; between ranks, comm/wire.h turns them into bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "executor/claims.h"
#include "executor/sharded_save.h"
#include "executor/turn_broker.h"
#include "generate/group_sampler.h"
#include "io/safetensors.h"
#include "learn/learner.h"
#include "plan/workload.h"

namespace zerodrift::rpc {

struct Done {};

// --- To samplers ---

struct Sample {
  using Reply = SampledGroups;
  GroupSampling sampling;
  std::vector<TrajectoryGroup> prompts;
  // Set for a call from outside the run, whose memory is planned when it is made.
  std::optional<LimitOverrides> outside;
  TurnBroker* broker = nullptr;  // for episodes; the address means nothing beyond rank 0
};

// --- To learners ---

// Allocates gradients and moments.
struct BeginRun {
  using Reply = Done;
  bool new_reference = false;  // the weights as they are now become the KL reference
};

struct EndRun {
  using Reply = Done;
};

// Moves the KL reference towards the master weights.
struct SyncReference {
  using Reply = Done;
};

struct Score {
  using Reply = LearnerOutput;
  Filter filter;
  std::vector<TrajectoryGroup> groups;
  bool under_reference = false;
  std::optional<LimitOverrides> outside;  // as in Sample
};

struct Learn {
  struct Reply {
    int64_t version = 0;
    LearnerOutput output;
  };
  TrainingBatch batch;
};

// These two reply with a squared norm for each parameter, which is 0 unless the worker owns it.
struct MeasureGradient {
  using Reply = std::vector<double>;
};

// Works out AdamW's change without making it, and leaves it as the pending update.
struct TryUpdate {
  using Reply = std::vector<double>;
  double gradient_norm = 0;
  double learning_rate = 0;
  int64_t step = 0;
};

struct WriteMoments {
  using Reply = WrittenFiles;
  std::string folder;
};

struct ReadMoments {
  using Reply = Done;
  std::string folder;
  bool with_reference = true;  // if it is one that moves
};

// --- About the weights ---

// The digests of what the worker has loaded.
struct ListLoaded {
  using Reply = Claims;
};

// Replies with the digests of the saved weights that the worker owns, and leaves their loading as
// the pending update.
struct TryRestore {
  using Reply = Claims;
  std::string folder;
};

// The four steps of a publication. The first allocates the next version.
struct ReserveVersion {
  using Reply = Done;
  std::vector<ParameterId> changed;
};

// Applies the pending update to the master weights, and replies with their new digests.
struct CommitUpdate {
  using Reply = Claims;
};

// Brings the changed weights from their owners into the next version. It may be repeated.
struct StageVersion {
  struct Reply {
    Claims installed;
    Claims sent_narrow;  // the digests of what it sent in BF16
  };
};

// Makes that version live, or discards it.
struct SwitchVersion {
  using Reply = Done;
  bool accepted = false;
  int64_t version = 0;
  Digest digest;
};

// To all the learners at once.
struct WriteModelShard {
  using Reply = WrittenFiles;
  std::string folder;
};

struct FetchWeights {
  using Reply = std::vector<float>;
  ParameterId id = kNoParameter;
  Range elements;
};

// --- About the worker ---

struct FindFile {
  using Reply = int;  // 1 if it is there
  std::string path;
};

// The bytes of tensors sent to other ranks since it was last asked.
struct CountTraffic {
  struct Reply {
    int64_t weights = 0;  // gathered by learners
    int64_t gradients = 0;
    int64_t tokens = 0;  // to experts and back
    int64_t publication = 0;
    int64_t repeated = 0;  // of any message, because it failed its checksum
  };
};

// Whether the worker's process has been asked to stop the run.
struct PollStop {
  struct Reply {
    bool requested = false;
    int signal = 0;
  };
};

// Between ranks, a message is known by its place in this list.
using Messages = std::tuple<Sample, BeginRun, EndRun, SyncReference, Score, Learn, MeasureGradient,
                            TryUpdate, WriteMoments, ReadMoments, ListLoaded, TryRestore,
                            ReserveVersion, CommitUpdate, StageVersion, SwitchVersion,
                            WriteModelShard, FetchWeights, FindFile, CountTraffic, PollStop>;

template <class Message, size_t kIndex = 0>
constexpr size_t index_of() {
  if constexpr (std::is_same_v<Message, std::tuple_element_t<kIndex, Messages>>) {
    return kIndex;
  } else {
    return index_of<Message, kIndex + 1>();
  }
}

}  // namespace zerodrift::rpc
