// What rank 0 asks of the ranks, itself included, and what they answer.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/wire.h"
#include "io/safetensors.h"
#include "learn/learner.h"

namespace zerodrift {

enum class Order : uint8_t {
  // These may talk among the ranks.
  kSample,
  kScore,
  kLearn,
  kStage,  // bring the next version to the samplers, beside the live one
  // These never do.
  kSwitch,
  kLoaded,
  kBeginRun,
  kMeasureGradient,
  kTryUpdate,
  kCommitUpdate,
  kFetch,
  kFindFile,
  kWriteMoments,
  kRestore,
  kCountBytes,
  kDone,  // the call that all ranks are in has ended
};

// A rank's word that it holds these contents for a parameter.
struct Claim {
  ParameterId id = kNoParameter;
  Digest digest;
};

using Claims = std::vector<Claim>;

// Bytes of tensors sent to other ranks.
struct Traffic {
  int64_t weights = 0;  // gathered by learners
  int64_t gradients = 0;
  int64_t tokens = 0;  // to experts and back
  int64_t publication = 0;
};

template <>
struct WireFields<Completion> {
  static auto of(auto& one) { return std::tie(one.tokens, one.logprobs, one.finished); }
};

template <>
struct WireFields<Group> {
  static auto of(auto& group) { return std::tie(group.row, group.prompt, group.completions); }
};

template <>
struct WireFields<Rollout> {
  static auto of(auto& all) { return std::tie(all.policy_version, all.weights_digest, all.groups); }
};

// Without its group, which travels beside it.
template <>
struct WireFields<Example> {
  static auto of(auto& example) { return std::tie(example.advantages, example.reference); }
};

template <>
struct WireFields<TensorIndexEntry> {
  static auto of(auto& entry) { return std::tie(entry.tensor, entry.file, entry.bytes); }
};

template <>
struct WireFields<RouterTotals> {
  static auto of(auto& all) {
    return std::tie(all.load, all.decisions, all.entropy, all.balance_loss);
  }
};

}  // namespace zerodrift
