// One table of cases for all kernels, by which any device is held to `reference`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/trial.h"

namespace zerodrift::test {

struct OpCase {
  const char* name;
  void (*body)(Trial&);
  int64_t variants;         // each has its own seed and shapes
  bool finite = true;       // no result is NaN, so poison that is left in one shows
  bool multiplies = false;  // its results depend on the arithmetic

  // Those under which it is worth running.
  std::vector<Arithmetic> arithmetics() const;
  std::vector<Result> run(Device& device, int64_t variant) const;
};

std::span<const OpCase> op_cases();

// Describes the first number whose bits differ, or is empty. One NaN is as good as another: their
// signs and payloads are outside the contract.
std::string first_difference(std::span<const Result> expected, std::span<const Result> actual);

}  // namespace zerodrift::test
