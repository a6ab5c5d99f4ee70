#pragma once

#include <mpi.h>

#include <atomic>
#include <functional>
#include <limits>
#include <string>
#include <thread>

namespace zerodrift {

// Finds a rank that has stopped without dying. The ranks form a ring, and in each a thread of its
// own tells the rank before it that it is alive. So no work is mistaken for silence, however long.
class Heartbeat {
 public:
  // Collective, and needs MPI_THREAD_MULTIPLE. It ends by itself when MPI is finalised.
  explicit Heartbeat(std::function<void(const std::string& reason)> on_silence);

  void set_timeout(double seconds) { timeout_ = seconds; }
  // Falls silent, for a process that is about to exit without finalising MPI.
  void stop();

 private:
  enum class Phase : uint8_t { kBeating, kFinalising, kStopped };

  void enter(Phase phase);
  void run();

  std::function<void(const std::string&)> on_silence_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::atomic<double> timeout_ = std::numeric_limits<double>::infinity();
  std::atomic<Phase> phase_ = Phase::kBeating;
  std::thread thread_;
};

}  // namespace zerodrift
