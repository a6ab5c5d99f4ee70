#pragma once

#include <span>
#include <string>

#include "kernels/op_table.h"

namespace zerodrift::test {

// Cases for the edges that only the CUDA kernels have, followed by the op table.
std::span<const OpCase> gpu_cases();

// Runs all of a case's variants on `cuda`. Describes the first difference from `reference`, or is
// empty.
std::string difference_on_cuda(const OpCase& op, Arithmetic arithmetic);

}  // namespace zerodrift::test
