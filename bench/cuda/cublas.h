// cuBLAS, loaded at run time, so that the benchmark also starts where there is none.
#pragma once

#include <dlfcn.h>

#include "tensor/tensor.h"

namespace zerodrift::bench {

class Cublas {
 public:
  Cublas() {
    for (const char* name : {"libcublas.so.13", "libcublas.so.12"}) {
      if (library_ == nullptr) library_ = dlopen(name, RTLD_NOW);
    }
    if (library_ != nullptr && function<void**>("cublasCreate_v2")(&handle_) != 0)
      handle_ = nullptr;
  }

  explicit operator bool() const { return handle_ != nullptr; }

  // out = op(b) op(a) + keep * out, summed in FP32. cuBLAS is column-major, so it sees each tensor
  // transposed, and takes the right operand first.
  void multiply(const Tensor& a, bool turn_a, const Tensor& b, bool turn_b, const Tensor& out,
                float keep) const {
    constexpr int kCompute32F = 68;
    constexpr int kDefaultAlgorithm = -1;
    const auto type = [](const Tensor& x) { return x.dtype() == DType::kBfloat16 ? 14 : 0; };
    const auto n = [](int64_t size) { return static_cast<int>(size); };
    const float one = 1;
    call("cublasGemmEx", handle_, n(turn_a ? 1 : 0), n(turn_b ? 1 : 0), n(out.cols()),
         n(out.rows()), n(turn_a ? a.cols() : a.rows()), &one, a.address(), type(a), n(a.cols()),
         b.address(), type(b), n(b.cols()), &keep, out.address(), type(out), n(out.cols()),
         kCompute32F, kDefaultAlgorithm);
  }

  // It has a stream of its own, which reading an element of the output waits for.
  void wait_for(const Tensor& out) const {
    uint16_t element = 0;
    call("cublasGetVector", 1, int{sizeof element}, out.address(), 1, &element, 1);
  }

 private:
  template <class... Arguments>
  int (*function(const char* name) const)(Arguments...) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int status = function<Arguments...>(name)(arguments...);
    if (status != 0) fail<RunError>("{} failed with status {}", name, status);
  }

  void* library_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace zerodrift::bench
