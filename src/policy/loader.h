// Reads a model's parameters into a device, in pieces and on several threads. No parameter is ever
// held whole in another form than those that it is wanted in.
#pragma once

#include <span>
#include <vector>

#include "kernels/device.h"
#include "model/storage.h"

namespace zerodrift {

// Where a parameter is wanted. Either place may be absent.
struct LoadTarget {
  ParameterId id = kNoParameter;
  Tensor master;
  Weight weight;
};

// Returns each target's digest, which is that of its FP32 values.
std::vector<Digest> load_parameters(Device& device, const Model& model, const Storage& storage,
                                    const TensorFiles& files, std::span<const LoadTarget> targets,
                                    int threads);

// What loading a parameter can put to use: a piece on each thread, but no more than the whole in
// FP32.
int64_t useful_loading_bytes(const Parameter& parameter, int64_t threads);
// As many of `threads` as have room for their pieces in `host_bytes`, and at least one.
int loading_threads(const Model& model, int threads, int64_t host_bytes);

}  // namespace zerodrift
