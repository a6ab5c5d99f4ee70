// The schedule of one layer's exchange of rows within a team. Every rank works it out for itself,
// from what all have said.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// What a rank tells its team.
struct ExpertLoad {
  std::vector<int32_t> rows;  // that it has for each expert
  int64_t capacity = 0;       // the most rows that it takes in one round
  bool in_pack = false;       // it is learning from a pack, and these are its next rows
  bool closes_pack = false;
  int32_t pack = 0;
};

// One rank's part in a round. Rows arrive by sender and then by expert, and are worked on by expert
// and then by sender.
struct ExpertRound {
  std::vector<Range> sent;           // by peer, of this rank's sorted rows
  std::vector<Range> received;       // by peer, of the arrival rows
  std::vector<int32_t> arrival_row;  // by working row
  std::vector<int32_t> working_row;  // by arrival row
  Segments segments;                 // of the working rows
};

// The rounds of the rank at `position`; all of a team have equally many, and at least one. They are
// in the order that gradients need: the senders in turn, and each one's rows last first.
std::vector<ExpertRound> plan_expert_rounds(std::span<const ExpertLoad> loads, int64_t position);

}  // namespace zerodrift
