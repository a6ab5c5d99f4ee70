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
  // `signal` is the number of the signal that is the reason, or 0.
  void request(int signal = 0) {
    if (signal != 0) signal_ = signal;
    requested_ = true;
  }
  void clear() {
    requested_ = false;
    signal_ = 0;
  }
  bool requested() const { return requested_; }
  int signal() const { return signal_; }
  void throw_if_requested() const {
    if (requested_) throw Stopped();
  }

 private:
  std::atomic<bool> requested_ = false;
  std::atomic<int> signal_ = 0;
};

}  // namespace zerodrift
