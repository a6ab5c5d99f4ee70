// Which element of a matrix each lane holds, in the warp-wide instructions that the executor
// models. tools/check_cuda.sh holds these to CuTe's tables.
#pragma once

namespace zerodrift::test::executor {

struct Element {
  int row;
  int column;
};

// mma.sync.m16n8k16, for a lane's i-th value. An even value fills the low half of a register.
constexpr Element mma_a(int lane, int i) {  // [m, k]
  return {lane / 4 + 8 * (i / 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i / 4)};
}
constexpr Element mma_b(int lane, int i) {  // [k, n]
  return {2 * (lane % 4) + i % 2 + 8 * (i / 2), lane / 4};
}
constexpr Element mma_c(int lane, int i) {  // [m, n]
  return {lane / 4 + 8 * (i / 2), 2 * (lane % 4) + i % 2};
}

// ldmatrix.x4, for a lane's i-th value. The row is the lane whose address it comes from.
constexpr Element loaded(bool transposed, int lane, int i) {
  const int across = 2 * (lane % 4) + i % 2;
  return {8 * (i / 2) + (transposed ? across : lane / 4), transposed ? lane / 4 : across};
}

}  // namespace zerodrift::test::executor
