#pragma once

#include <atomic>
#include <exception>

namespace zerodrift {

// Thrown out of work that was asked to stop. That work has changed no lasting state.
class Stopped : public std::exception {
 public:
  const char* what() const noexcept override { return "stopped on request"; }
};

// Lets another thread, or a signal handler, end long work at its next safe point.
class StopFlag {
 public:
  void request() { requested_ = true; }
  void clear() { requested_ = false; }
  bool requested() const { return requested_; }
  void throw_if_requested() const {
    if (requested_) throw Stopped();
  }

 private:
  std::atomic<bool> requested_ = false;
};

}  // namespace zerodrift
