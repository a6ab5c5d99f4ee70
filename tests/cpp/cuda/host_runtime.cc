// kernels/cuda/runtime.h for the executor. Each allocation is one of the heap's, so ASan guards it.
#include <algorithm>

#include "cuda/executor.h"
#include "kernels/cuda/runtime.h"

namespace zerodrift::gpu {

// So few that small matrices reach the large tiles.
int multiprocessors() { return 4; }

int64_t free_bytes() { return test::executor::settings.memory_bytes; }

void* allocate(int64_t bytes) {
  auto* address = new unsigned char[bytes];
  std::fill_n(address, bytes, 0xFF);
  return address;
}

void release(void* address) noexcept { delete[] static_cast<unsigned char*>(address); }

void copy_within(void* to, const void* from, int64_t bytes) {
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void copy_in(void* to, const void* from, int64_t bytes) { copy_within(to, from, bytes); }
void copy_out(void* to, const void* from, int64_t bytes) { copy_within(to, from, bytes); }
void fill_zero(void* to, int64_t bytes) {
  std::fill_n(static_cast<std::byte*>(to), bytes, std::byte{});
}

}  // namespace zerodrift::gpu
