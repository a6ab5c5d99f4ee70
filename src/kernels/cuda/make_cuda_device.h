#pragma once

#include <memory>
#include <optional>

#include "kernels/device.h"

namespace zerodrift {

// Throws InputError if the build has no CUDA, or the machine no driver or suitable GPU. Tiles are
// chosen to fill the GPU's `multiprocessors`; a test that names fewer reaches more of them.
std::shared_ptr<Device> make_cuda_device(Arithmetic arithmetic,
                                         std::optional<int> multiprocessors = {});

}  // namespace zerodrift
