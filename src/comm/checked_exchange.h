// Transfers that carry checksums. A receiver tells each sender whether all arrived intact, and what
// did not is sent again, so no caller ever sees damaged bytes.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/digest.h"
#include "comm/communicator.h"

namespace zerodrift {

// Each has a digest for every message, in order.
struct Checksums {
  std::vector<Digest> of_sends;
  std::function<std::vector<Digest>()> of_receives;  // called after each arrival
};

// As Communicator::exchange, but two ranks must also group their messages into calls alike. Ends
// the job if one peer's messages arrive damaged several times in a row.
void checked_exchange(Communicator& communicator, Channel channel, std::span<const Message> sends,
                      std::span<const Message> receives, const Checksums& checksums);

// The same, with the digests of the messages' own bytes.
void checked_exchange(Communicator& communicator, Channel channel, std::span<const Message> sends,
                      std::span<const Message> receives);

template <class T>
Message message_of(int peer, T& value) {
  return {peer, std::as_writable_bytes(std::span(&value, 1))};
}

}  // namespace zerodrift
