// The one place that decides how a parameter is stored for computation, and how it travels.
#pragma once

#include <span>

#include "autograd/parameters.h"
#include "kernels/device.h"
#include "model/storage.h"

namespace zerodrift {

// `stored` is for a weight that still has its files' values. One from a BF16 file stays narrow at
// any precision, and a quantised one stays quantised, which changes no bit.
WeightFormat weight_format(const Parameter& parameter, Precision precision,
                           const StoredForm& stored = {});

// The smallest type that gives the same packed weight as the master weights do.
DType transfer_dtype(const Parameter& parameter, Precision precision);

int64_t weight_bytes(const Device& device, const Parameter& parameter, Precision precision,
                     const StoredForm& stored = {});
Weight empty_weight(Device& device, const Parameter& parameter, Precision precision,
                    const StoredForm& stored = {});
// The shape alone, for a parameter that is not kept here.
Weight absent_weight(const Parameter& parameter);

// Writes values[i], which may be of any type, over weights[ids[i]].
void pack_weights(Device& device, std::span<const ParameterId> ids, std::span<const Tensor> values,
                  const Weights& weights);

}  // namespace zerodrift
