// Stands in for the .cu files of this folder in a build without CUDA.
#include "kernels/cuda/make_cuda_device.h"

namespace zerodrift {

std::shared_ptr<Device> make_cuda_device(Arithmetic /*arithmetic*/,
                                         std::optional<int> /*multiprocessors*/) {
  fail(
      "device is 'cuda', but this build has no CUDA kernels; install the CUDA toolkit and build "
      "again with ZERODRIFT_CUDA=ON");
}

}  // namespace zerodrift
