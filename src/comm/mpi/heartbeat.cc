#include "comm/mpi/heartbeat.h"

#include <chrono>
#include <sstream>
#include <utility>

namespace zerodrift {
namespace {

constexpr std::chrono::duration<double> kInterval(0.1);
constexpr int kAliveTag = 0;
constexpr int kFarewellTag = 1;

}  // namespace

Heartbeat::Heartbeat(std::function<void(const std::string&)> on_silence)
    : on_silence_(std::move(on_silence)) {
  MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, whoever has called it.
  const auto on_finalise = [](MPI_Comm, int, void* self, void*) {
    static_cast<Heartbeat*>(self)->enter(Phase::kFinalising);
    return MPI_SUCCESS;
  };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalise, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  thread_ = std::thread(&Heartbeat::run, this);
}

void Heartbeat::stop() { enter(Phase::kStopped); }

void Heartbeat::enter(Phase phase) {
  phase_ = phase;
  if (thread_.joinable()) thread_.join();
}

void Heartbeat::run() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm_, &rank);
  MPI_Comm_size(comm_, &size);
  const int watcher = (rank + size - 1) % size;
  const int watched = (rank + 1) % size;
  MPI_Request beat = MPI_REQUEST_NULL;
  bool said_farewell = false;
  bool heard_farewell = false;
  // Counted in intervals and not by the clock, so a job that is suspended as a whole goes on.
  double silence = 0;
  for (; phase_ != Phase::kStopped; std::this_thread::sleep_for(kInterval)) {
    int sent = 0;
    MPI_Test(&beat, &sent, MPI_STATUS_IGNORE);
    if (sent != 0 && !said_farewell) {
      said_farewell = phase_ == Phase::kFinalising;
      // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): MPI_Test has completed the last one
      MPI_Isend(nullptr, 0, MPI_BYTE, watcher, said_farewell ? kFarewellTag : kAliveTag, comm_,
                &beat);
      MPI_Test(&beat, &sent, MPI_STATUS_IGNORE);
    }

    silence += kInterval.count();
    for (int heard = 1; heard != 0;) {
      MPI_Status status;
      MPI_Iprobe(watched, MPI_ANY_TAG, comm_, &heard, &status);
      if (heard == 0) continue;
      MPI_Recv(nullptr, 0, MPI_BYTE, watched, status.MPI_TAG, comm_, MPI_STATUS_IGNORE);
      heard_farewell = status.MPI_TAG == kFarewellTag;
      silence = 0;
    }
    if (heard_farewell && said_farewell && sent != 0) return;
    if (heard_farewell || silence <= timeout_) continue;
    std::ostringstream reason;
    reason << "rank " << watched << " has not answered for " << timeout_
           << " s (rank_timeout), so the job ends; it can be resumed from its last checkpoint";
    on_silence_(reason.str());
  }
}

}  // namespace zerodrift
