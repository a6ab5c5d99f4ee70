// The static libstdc++ refers to this function, which came with glibc 2.36. With a definition of
// its own, the kit also starts on Ubuntu 22.04.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

extern "C" uint32_t arc4random() noexcept {
  uint32_t value = 0;
  if (getentropy(&value, sizeof value) != 0) std::abort();
  return value;
}
