#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "ranks/rank.h"

namespace zerodrift {

// Rank 0 runs the loop, the rewards and the files, and gives orders; the other ranks only carry
// them out. So ranks cannot disagree about what comes next.
class ChainOfCommand {
 public:
  ChainOfCommand(Communicator& communicator, Rank& rank)
      : communicator_(communicator), rank_(rank) {}

  // Every rank calls this. Rank 0 runs `lead`, which may give orders and call this again, while the
  // others serve. All return its result, or throw its error.
  Bytes together(const std::string& name, const std::function<Bytes()>& lead);

  // For rank 0. Gives each of `ranks` its arguments(rank), and returns their answers in order.
  // Throws the first rank's error, if any has one.
  using Arguments = std::function<Bytes(int rank)>;
  std::vector<Bytes> call(Range ranks, Order order, const Arguments& arguments);
  std::vector<Bytes> call(Range ranks, Order order, const Bytes& arguments = {});

  // The same, but it does not wait if rank 0 has no part. The answers come from the function
  // returned, and other calls may be made before it.
  std::function<std::vector<Bytes>()> start(Range ranks, Order order, const Arguments& arguments);

 private:
  struct Pending {
    Range ranks;
    std::vector<Bytes> outcomes;  // as they travel; those from other ranks come last
  };

  Bytes outcome_of(Order order, std::span<const std::byte> arguments);
  void collect(Pending& pending);
  Bytes serve(const std::string& name);

  Communicator& communicator_;
  Rank& rank_;
  std::recursive_mutex mutex_;  // callbacks may come from another thread than the loop's
  int depth_ = 0;
  std::shared_ptr<Pending> pending_;
};

// Runs `body` on every rank of `team`. If it throws InputError or RunError on any, all throw that.
void agree(const Team& team, const std::function<void()>& body);

}  // namespace zerodrift
