#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "base/integers.h"

namespace zerodrift {

inline constexpr int64_t kLineBytes = 64;  // of a cache line
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

// Memory that grows to the largest request and is then reused.
class Workspace {
 public:
  // Uninitialised, aligned, and valid until the next call.
  float* floats(int64_t count) {
    if (count > capacity_) {
      lines_.reset();
      capacity_ = round_up(count + count / 8, kLineFloats);
      lines_ = std::make_unique_for_overwrite<Line[]>(capacity_ / kLineFloats);
    }
    return reinterpret_cast<float*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    float values[kLineFloats];
  };

  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

// One thread's working memory.
struct alignas(64) Scratch : Workspace {
  Workspace narrowed;  // for the operands of dot products
  std::vector<uint64_t> ranks;
};

}  // namespace zerodrift
