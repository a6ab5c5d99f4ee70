#pragma once

#include <cfenv>

namespace zerodrift {

// Sets round-to-nearest with denormals on for a scope, and then restores the thread's own mode.
// Another library in the process may have switched on flush-to-zero.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  std::fenv_t saved_{};
};

// Calls a user's callback, if there is one, and undoes any change that it makes to the mode: merely
// loading a library that was built with fast-math is one.
template <class Callback, class... Args>
void call_out(const Callback& callback, const Args&... args) {
  const StandardFloatMode mode;
  if (callback) callback(args...);
}

// The same, for the result of a callback that is there.
template <class Callback, class... Args>
auto call_for(const Callback& callback, const Args&... args) {
  const StandardFloatMode mode;
  return callback(args...);
}

}  // namespace zerodrift
