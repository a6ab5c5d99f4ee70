// Preloaded, it sends PyTorch's plain FP32 products to another BLAS, and leaves the batched ones
// with PyTorch's own. OpenBLAS 0.3.34 crashes on those, and the peer's delta rule is made of them.
#include <dlfcn.h>

#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming): the name is Fortran's
extern "C" [[gnu::visibility("default")]] void sgemm_(
    const char* transpose_a, const char* transpose_b, const int* m, const int* n, const int* k,
    const float* alpha, const float* a, const int* lda, const float* b, const int* ldb,
    const float* beta, float* c, const int* ldc) {
  static const auto kOther = reinterpret_cast<decltype(&sgemm_)>(
      dlsym(dlopen(std::getenv("PEER_BLAS"), RTLD_NOW | RTLD_LOCAL), "sgemm_"));
  kOther(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
