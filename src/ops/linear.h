#pragma once

#include <span>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// For routed experts these are expert 0's parameters, and expert e's follow at id + e.
struct Linear {
  ParameterId weight = kNoParameter;
  ParameterId bias = kNoParameter;
};

// x W^T + bias for each of `linears`, in one launch. Each of the pass's segments uses its own
// expert's weight.
std::vector<Var> linear(const Pass& pass, const Var& x, std::span<const Linear> linears,
                        Precision precision);

inline Var linear(const Pass& pass, const Var& x, const Linear& one, Precision precision) {
  return linear(pass, x, std::span(&one, 1), precision).front();
}

// y[i] += linears[i](x), perhaps in place, so no op may have read or saved y[i] yet.
void add_linear(const Pass& pass, const Var& x, std::span<const Linear> linears, std::span<Var> y);

// Rows of an embedding. It records nothing: its gradient is taken once a whole pack's rows have
// theirs, by embed_backward.
Tensor embed(const Pass& pass, ParameterId table, Indices tokens);

// Adds one pack's rows of dy to the rows of their tokens. `skipped` gets no gradient.
void embed_backward(Gradients& gradients, ParameterId table, int32_t pack, Indices tokens,
                    const Tensor& dy, int32_t skipped);

}  // namespace zerodrift
