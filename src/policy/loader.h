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

// The FP32 bytes of a parameter's largest piece. A GPU holds one piece at a time.
int64_t loading_piece_bytes(const Parameter& parameter);
// What loading holds on the host.
int64_t loading_host_bytes(const Model& model, int64_t threads);

}  // namespace zerodrift
