// What answers the policy between its turns: tools, a game, a simulated user. An episode is one
// completion, made of the policy's turns and of the tokens that were fed to it after each.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "zerodrift/rollout.h"

namespace zerodrift {

struct EpisodeStart {
  int64_t row = 0;  // in the dataset
  // Below 2^31. It is the same for a group's episodes, and again after a resume.
  int64_t group_seed = 0;
};

// What the policy sampled up to a stop token, a stop string or the length limit.
struct Turn {
  int64_t episode = 0;  // its place in the list that reset() was given
  Tokens tokens;
  int64_t room = 0;  // the most tokens that may be fed; 0 after a stop string
};

struct Feedback {
  int64_t episode = 0;
  // To append. The episode ends if there are none, or if they fill the turn's room.
  Tokens tokens;
  std::string transcript;  // any UTF-8 text; the last one stays with the completion
  std::string error;       // unless this is empty, the run saves and fails with it
};

// A run has one batch of episodes at a time: it calls reset(), then step() until all have ended,
// and then the reward callback. It may also give a batch up. Every fed token is recorded, so verify
// needs no environment.
class Environment {
 public:
  // May be called from any thread and at any time, even once its batch has been given up.
  using Reply = std::function<void(Feedback)>;

  virtual ~Environment() = default;

  // The most tokens that reset() adds to a row's prompt, or by which an episode's prompt goes on
  // past what its whole group has in common. Memory is planned for it.
  virtual int64_t max_observation_length() const { return 0; }

  // Returns each episode's whole prompt, or nothing to keep the rows' own. A group's episodes are
  // consecutive, and their prompts must begin with the same token.
  virtual std::vector<Tokens> reset(std::span<const EpisodeStart> episodes) = 0;

  // Each turn needs one reply, sooner or later. Sampling waits for this call, and goes on with the
  // other episodes while a reply is outstanding. Calls come from several threads, one at a time.
  virtual void step(std::span<const Turn> turns, const Reply& reply) = 0;
};

}  // namespace zerodrift
