#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace zerodrift {

struct Message {
  int peer = 0;
  std::span<std::byte> bytes;
};

// Messages on one channel pass independently of those on another, so each can have its own thread.
enum class Channel : uint8_t {
  kMain,
  kTurns,      // of episodes; several threads may use it at once, each with a peer of its own
  kPrefetch,   // the next stage's weights
  kGradients,  // the last stage's partials
};

// Moves bytes between the ranks of a job. It never adds: every sum is ours, in our order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The ranks on this machine.
  virtual int local_size() const = 0;

  // Returns when all are done. Between two ranks, messages arrive in the order sent, and both know
  // their sizes. None is addressed to the rank itself. The engine calls this only through
  // checked_exchange().
  virtual void exchange(Channel channel, std::span<const Message> sends,
                        std::span<const Message> receives) = 0;

  // Whether the MPI library says that a message's bytes may be in a GPU's memory.
  virtual bool is_cuda_aware() const { return false; }

  // From now on, the job ends if a rank shows no sign of life for this long.
  virtual void set_timeout(double /*seconds*/) {}

  // Ends the whole job, for a failure that leaves other ranks waiting.
  [[noreturn]] virtual void abort(const std::string& reason) = 0;

  // What this rank has sent again, because it arrived damaged.
  std::atomic<int64_t> repeated_bytes = 0;
};

// The job that this process was launched into by mpirun or srun, or single_process(). MPI is
// loaded only then, so nothing else needs it.
std::shared_ptr<Communicator> world();

// This process's rank by the launcher's environment, without starting MPI; 0 if it runs alone.
int launched_rank();
int launched_ranks();

// A world of one rank, which has nobody to send to.
std::shared_ptr<Communicator> single_process();

}  // namespace zerodrift
