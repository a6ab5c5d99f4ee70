#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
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
constexpr int kSideTag = 2;
constexpr int kPatientSightings = 8;
constexpr size_t kLargestMessage = size_t{1} << 30;  // MPI counts in int

// The messages of one exchange.
struct Transfers {
  std::vector<MPI_Request> requests;
  std::vector<int> peers;  // by request
};

// MPI is started for one thread at a time.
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
    side_ = std::make_shared<MpiCommunicator>(*this);
    side_->tag_ = kSideTag;
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_size() const override { return local_size_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    Transfers transfers;
    for (const Message& message : receives) post(MPI_Irecv, message, transfers);
    for (const Message& message : sends) post(MPI_Isend, message, transfers);
    wait(transfers);
  }

  Communicator& side_channel() override { return side_ ? *side_ : *this; }

  [[noreturn]] void abort(const std::string& reason) override {
    std::fprintf(stderr, "zerodrift: failed on rank %d: %s\n", rank_, reason.c_str());
    // The launcher ends the other ranks when one exits with an error.
    std::_Exit(1);
  }

 private:
  template <class Start>
  void post(const Start& start, const Message& message, Transfers& transfers) const {
    const auto turn = mpi_turn();
    for (size_t at = 0; at < message.bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, message.bytes.size() - at));
      start(message.bytes.data() + at, count, MPI_BYTE, message.peer, tag_, comm_,
            &transfers.requests.emplace_back());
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
  int tag_ = kDataTag;
  std::shared_ptr<MpiCommunicator> side_;  // a copy with another tag
};

}  // namespace
}  // namespace zerodrift

// Never destroyed: the exit handler needs it.
extern "C" __attribute__((visibility("default"))) zerodrift::Communicator* zerodrift_join_mpi() {
  return new zerodrift::MpiCommunicator();
}
