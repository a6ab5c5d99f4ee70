#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "comm/communicator.h"

namespace zerodrift {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kDataTag = 0;
constexpr int kLeavingTag = 1;
constexpr int kPatientSightings = 8;
constexpr size_t kLargestMessage = size_t{1} << 30;  // MPI counts in int

class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator() {
    int started = 0;
    MPI_Initialized(&started);
    if (started == 0) {
      int provided = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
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
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return local_size_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    requests_.clear();
    peers_.clear();
    for (const Message& message : receives) post(MPI_Irecv, message);
    for (const Message& message : sends) post(MPI_Isend, message);
    wait();
  }

  [[noreturn]] void abort(const std::string& reason) override {
    std::fprintf(stderr, "zerodrift: failed on rank %d: %s\n", rank_, reason.c_str());
    // The launcher ends the other ranks when one exits with an error.
    std::_Exit(1);
  }

 private:
  template <class Start>
  void post(const Start& start, const Message& message) {
    for (size_t at = 0; at < message.bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, message.bytes.size() - at));
      start(message.bytes.data() + at, count, MPI_BYTE, message.peer, kDataTag, comm_,
            &requests_.emplace_back());
      peers_.push_back(message.peer);
    }
  }

  // MPI's own waits spin. This one gives the core up when nothing has arrived for a while, as
  // when a reward is being computed.
  void wait() {
    std::vector<int> finished(requests_.size());
    auto progressed = Clock::now();
    auto checked = progressed;
    int departures_seen = 0;
    auto left = static_cast<int>(requests_.size());
    while (left > 0) {
      int count = 0;
      MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, finished.data(),
                   MPI_STATUSES_IGNORE);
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
        check_peers(departures_seen);
      }
    }
  }

  bool has_left(int peer) const {
    int leaving = 0;
    MPI_Iprobe(peer, kLeavingTag, comm_, &leaving, MPI_STATUS_IGNORE);
    return leaving != 0;
  }

  // A rank that ends its script early would otherwise leave us waiting for ever. One sighting is
  // not enough, since its last message may have arrived together with its farewell. The first rank
  // that remains gives up soonest, so that the job ends with one message.
  void check_peers(int& sightings) {
    for (size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL || !has_left(peers_[i])) continue;
      int first = 0;
      while (first < rank_ && has_left(first)) ++first;
      if (++sightings < (first == rank_ ? 2 : kPatientSightings)) return;
      abort("rank " + std::to_string(peers_[i]) +
            " has ended while it is still needed; every rank must make the same calls");
    }
  }

  // After a failure, finalising would wait for ranks that the launcher should be ending.
  void leave(int status) {
    int finalised = 0;
    MPI_Finalized(&finalised);
    if (status != 0 || finalised != 0) return;
    requests_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, kLeavingTag, comm_, &requests_.emplace_back());
    }
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kLeavingTag, comm_, &requests_.emplace_back());
    }
    for (int done = 0; done == 0; std::this_thread::sleep_for(milliseconds(1))) {
      MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
    }
    MPI_Finalize();
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int local_size_ = 1;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;  // by request
};

}  // namespace
}  // namespace zerodrift

// Never destroyed: the exit handler needs it.
extern "C" __attribute__((visibility("default"))) zerodrift::Communicator* zerodrift_join_mpi() {
  return new zerodrift::MpiCommunicator();
}
