// Between the samplers, on any rank, and the one environment, on rank 0. Samplers ask and the
// broker answers, so neither ever waits for a message that is not due.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "model/spec.h"
#include "zerodrift/environment.h"

namespace zerodrift {

// In these two, a sampler's episodes have its own numbers.
struct TurnReport {
  std::vector<Turn> turns;
  bool idle = false;    // the answer may wait a moment for feedback
  bool closed = false;  // the sampler's last word, which gets no answer
};

struct TurnAnswer {
  std::vector<Feedback> feedback;
  bool cancelled = false;
};

class TurnBroker {
 public:
  // The samplers take the groups in turn.
  struct Batch {
    Range samplers;  // their ranks
    int64_t groups = 0;
    int64_t generations = 1;
  };

  // Serves each sampler on another rank from a thread of its own, until that sampler has closed.
  // `cancelled` is polled, and may be empty.
  TurnBroker(Environment& environment, const ModelSpec& spec, Communicator& communicator,
             const Batch& batch, std::function<bool()> cancelled);

  // Gives the environment the turns, and returns the feedback that has come for this rank. After
  // any failure every answer is a cancellation.
  TurnAnswer exchange(int rank, TurnReport report);
  // Returns when the samplers on other ranks have closed.
  void join() { servers_.clear(); }
  // Throws the first failure, or Stopped if the batch was cancelled.
  void check() const;

 private:
  // The environment's replies keep it alive, since they may come after the broker has gone.
  struct Mailbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Feedback> arrived;
  };

  void serve(Communicator& communicator, int rank);
  void pass_on(int rank, std::vector<Turn> turns);
  void deliver(Feedback feedback);
  void note_failure(std::exception_ptr failure);

  Environment& environment_;
  const ModelSpec& spec_;
  Batch batch_;
  std::function<bool()> cancelled_;
  std::mutex stepping_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();  // its mutex guards the rest
  std::vector<std::optional<int64_t>> rooms_;   // by episode, while its turn awaits a reply
  std::vector<std::vector<Feedback>> inboxes_;  // by rank
  std::exception_ptr failure_;
  std::vector<std::jthread> servers_;
};

// A sampler's end of the line. It closes when it is destroyed.
class TurnLine {
 public:
  // `broker` is used on rank 0 only.
  TurnLine(Communicator& communicator, TurnBroker* broker)
      : communicator_(communicator), broker_(broker) {}
  ~TurnLine();
  TurnLine(const TurnLine&) = delete;
  TurnLine& operator=(const TurnLine&) = delete;

  TurnAnswer exchange(TurnReport report);

 private:
  Communicator& communicator_;
  TurnBroker* broker_;
};

}  // namespace zerodrift
