#pragma once

#include <stdexcept>

namespace zerodrift {

// The user's input is at fault. The message names the field or file, and the value.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A run failed after it had started. The last good state is whole.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The learner's log-probs differed from the sampler's under the same weights.
class DriftError : public RunError {
 public:
  using RunError::RunError;
};

}  // namespace zerodrift
