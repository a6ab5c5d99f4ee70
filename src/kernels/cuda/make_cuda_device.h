#pragma once

#include <memory>

#include "kernels/device.h"

namespace zerodrift {

// Throws InputError if the build has no CUDA, or the machine no driver or suitable GPU.
std::shared_ptr<Device> make_cuda_device(Arithmetic arithmetic);

}  // namespace zerodrift
