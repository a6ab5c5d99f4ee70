// Ops that only move the columns of a row, which is made of `heads` heads of equal width.
#pragma once

#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// Cuts each head into parts of these widths. Result i has every head's part i. A result that goes
// unused has a gradient of 0.
std::vector<Var> split_heads(const Pass& pass, const Var& x, const std::vector<int64_t>& widths);

// The inverse.
Var join_heads(const Pass& pass, const std::vector<Var>& parts, int64_t heads);

// Each head `copies` times over, side by side.
Var repeat_heads(const Pass& pass, const Var& x, int64_t heads, int64_t copies);

// Each head, lengthened with zeros or cut short to `width`.
Var resize_heads(const Pass& pass, const Var& x, int64_t heads, int64_t width);

}  // namespace zerodrift
