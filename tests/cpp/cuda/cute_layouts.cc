// Holds the executor's fragment layouts to CuTe's. It needs CUTLASS's and CUDA's headers, but no
// GPU.
#include <cstdio>
#include <cute/tensor.hpp>

#include "cuda/fragments.h"

namespace {

namespace executor = zerodrift::test::executor;

int checked = 0;
int wrong = 0;

// Both give a position for (lane, value).
template <class Theirs, class Ours>
void compare(const char* name, int values, const Theirs& theirs, const Ours& ours) {
  for (int i = 0; i < 32 * values; ++i, ++checked) {
    if (theirs(i / values, i % values) == ours(i / values, i % values)) continue;
    std::printf("%s: lane %d, value %d differs from CuTe's\n", name, i / values, i % values);
    ++wrong;
  }
}

// CuTe's copy layouts give the position of each bit.
template <class Instruction>
void compare_load(const char* name, bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare(
      name, 8, [](int lane, int i) { return typename Traits::DstLayout()(lane, 16 * i); },
      [&](int lane, int i) {
        const auto [from, column] = executor::loaded(transposed, lane, i);
        return typename Traits::SrcLayout()(from, 16 * column);
      });
}

}  // namespace

int main() {
  // In CuTe's tables, m or n varies fastest.
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  compare("a", 8, Traits::ALayout(), [](int lane, int i) {
    const auto [m, k] = executor::mma_a(lane, i);
    return m + 16 * k;
  });
  compare("b", 4, Traits::BLayout(), [](int lane, int i) {
    const auto [k, n] = executor::mma_b(lane, i);
    return n + 8 * k;
  });
  compare("c", 4, Traits::CLayout(), [](int lane, int i) {
    const auto [m, n] = executor::mma_c(lane, i);
    return m + 16 * n;
  });
  compare_load<cute::SM75_U32x4_LDSM_N>("ldmatrix", false);
  compare_load<cute::SM75_U16x8_LDSM_T>("ldmatrix.trans", true);
  std::printf("%d of %d fragment positions equal CuTe's\n", checked - wrong, checked);
  return wrong == 0 ? 0 : 1;
}
