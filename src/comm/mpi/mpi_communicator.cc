#include <mpi.h>
#include <unistd.h>
#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "comm/mpi/heartbeat.h"

namespace zerodrift {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kLeavingTag = 256;  // those below are the channels'
constexpr int kPatientSightings = 8;
constexpr size_t kLargestMessage = size_t{1} << 30;  // MPI counts in int

// The messages of one exchange.
struct Transfers {
  std::vector<MPI_Request> requests;
  std::vector<int> peers;  // by request
};

// A script may have started MPI for one thread at a time.
std::unique_lock<std::mutex> mpi_turn() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator() {
    int started = 0;
    MPI_Initialized(&started);
    if (started == 0) {
      int provided = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
      on_exit([](int status, void* self) { static_cast<MpiCommunicator*>(self)->leave(status); },
              this);
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
    MPI_Comm local = MPI_COMM_NULL;
    MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
    MPI_Comm_size(local, &local_size_);
    MPI_Comm_free(&local);
    int threading = 0;
    MPI_Query_thread(&threading);
    if (threading == MPI_THREAD_MULTIPLE) {
      heartbeat_.emplace([this](const std::string& reason) { abort(reason); });
    } else if (rank_ == 0) {
      std::fputs(
          "zerodrift: MPI runs without MPI_THREAD_MULTIPLE, so rank_timeout has no effect.\n",
          stderr);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return local_size_; }

  void exchange(Channel channel, std::span<const Message> sends,
                std::span<const Message> receives) override {
    Transfers transfers;
    for (const Message& message : receives) post(MPI_Irecv, channel, message, transfers);
    for (const Message& message : sends) post(MPI_Isend, channel, message, transfers);
    wait(transfers);
  }

#ifdef MPIX_CUDA_AWARE_SUPPORT
  bool is_cuda_aware() const override { return MPIX_Query_cuda_support() != 0; }
#endif

  void set_timeout(double limit) override {
    if (heartbeat_) heartbeat_->set_timeout(limit);
  }

  [[noreturn]] void abort(const std::string& reason) override {
    std::fprintf(stderr, "zerodrift: failed on rank %d: %s\n", rank_, reason.c_str());
    // The launcher ends the other ranks when one exits with an error.
    std::_Exit(1);
  }

 private:
  template <class Start>
  void post(const Start& start, Channel channel, const Message& message,
            Transfers& transfers) const {
    const auto turn = mpi_turn();
    for (size_t at = 0; at < message.bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, message.bytes.size() - at));
      start(message.bytes.data() + at, count, MPI_BYTE, message.peer, static_cast<int>(channel),
            comm_, &transfers.requests.emplace_back());
      transfers.peers.push_back(message.peer);
    }
  }

  // MPI's own waits spin. This one gives the core up when nothing has arrived for a while, as
  // when a reward is being computed.
  void wait(Transfers& transfers) {
    std::vector<MPI_Request>& requests = transfers.requests;
    std::vector<int> finished(requests.size());
    auto progressed = Clock::now();
    auto checked = progressed;
    int departures_seen = 0;
    auto left = static_cast<int>(requests.size());
    while (left > 0) {
      int count = 0;
      auto turn = mpi_turn();
      MPI_Testsome(static_cast<int>(requests.size()), requests.data(), &count, finished.data(),
                   MPI_STATUSES_IGNORE);
      turn.unlock();
      left -= count;
      if (count > 0) progressed = Clock::now();
      const auto idle = Clock::now() - progressed;
      if (idle < milliseconds(2)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(idle / 64, microseconds(1000)));
      }
      if (Clock::now() - std::max(checked, progressed) > seconds(1)) {
        checked = Clock::now();
        check_peers(transfers, departures_seen);
      }
    }
  }

  bool has_left(int peer) const {
    const auto turn = mpi_turn();
    int leaving = 0;
    MPI_Iprobe(peer, kLeavingTag, comm_, &leaving, MPI_STATUS_IGNORE);
    return leaving != 0;
  }

  // A rank that ends its script early would otherwise leave us waiting for ever. One sighting is
  // not enough, since its last message may have arrived together with its farewell. The first rank
  // that remains gives up soonest, so that the job ends with one message.
  void check_peers(const Transfers& transfers, int& sightings) {
    const auto& [requests, peers] = transfers;
    for (size_t i = 0; i < requests.size(); ++i) {
      if (requests[i] == MPI_REQUEST_NULL || !has_left(peers[i])) continue;
      int first = 0;
      while (first < rank_ && has_left(first)) ++first;
      if (++sightings < (first == rank_ ? 2 : kPatientSightings)) return;
      abort("rank " + std::to_string(peers[i]) +
            " has ended while it is still needed; every rank must make the same calls");
    }
  }

  // After a failure, finalising would wait for ranks that the launcher should be ending.
  void leave(int status) {
    if (getpid() != process_) return;  // a forked child is no rank
    if (status != 0 && heartbeat_) heartbeat_->stop();
    int finalised = 0;
    MPI_Finalized(&finalised);
    if (status != 0 || finalised != 0) return;
    std::vector<MPI_Request> requests;
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, kLeavingTag, comm_, &requests.emplace_back());
    }
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kLeavingTag, comm_, &requests.emplace_back());
    }
    for (int done = 0; done == 0; std::this_thread::sleep_for(milliseconds(1))) {
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    }
    MPI_Finalize();
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int local_size_ = 1;
  pid_t process_ = getpid();
  std::optional<Heartbeat> heartbeat_;
};

}  // namespace
}  // namespace zerodrift

// Never destroyed: the exit handler needs it.
extern "C" __attribute__((visibility("default"))) zerodrift::Communicator* zerodrift_join_mpi() {
  return new zerodrift::MpiCommunicator();
}
