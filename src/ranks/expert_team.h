#pragma once

#include "comm/team.h"
#include "ops/experts.h"

namespace zerodrift {

// Ranks that hold one set of experts between them. Rows travel to their expert's rank and back,
// and none is dropped. A rank receives at most the rows that the whole team has in its chunks.
class ExpertTeam : public ExpertExchange {
 public:
  ExpertTeam(Communicator& communicator, Device& device, Range ranks)
      : team_(communicator, ranks), courier_(communicator, device), device_(device) {}

  std::shared_ptr<const Journey> plan(const Assignment& assignment) override;

  const Team& team() const { return team_; }
  int64_t take_count() { return courier_.take_count(); }

 private:
  class Trip;

  Team team_;
  Courier courier_;
  Device& device_;
};

}  // namespace zerodrift
