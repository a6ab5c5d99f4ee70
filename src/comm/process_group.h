#pragma once

#include <cstdint>
#include <vector>

#include "base/integers.h"
#include "comm/communicator.h"
#include "comm/wire.h"

namespace zerodrift {

// A message whose size the receiver does not know.
void send_bytes(Communicator& communicator, int peer, Bytes bytes,
                Channel channel = Channel::kMain);
Bytes receive_bytes(Communicator& communicator, int peer, Channel channel = Channel::kMain);

// Consecutive ranks, this one among them. All of them make each call together.
class ProcessGroup {
 public:
  ProcessGroup(Communicator& communicator, Range ranks, Channel channel = Channel::kMain)
      : communicator_(communicator), ranks_(ranks), channel_(channel) {}

  int64_t size() const { return ranks_.size(); }
  int64_t position() const { return communicator_.rank() - ranks_.begin; }
  int rank_at(int64_t position) const { return static_cast<int>(ranks_.begin + position); }

  // Element i comes from position i.
  std::vector<Bytes> all_gather(Bytes own) const;
  int64_t all_reduce_max(int64_t own) const;

 private:
  Communicator& communicator_;
  Range ranks_;
  Channel channel_;
};

}  // namespace zerodrift
