#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>

#include "tensor/free_list.h"
#include "tensor/tensor.h"

namespace zerodrift {

struct MemoryUse {
  int64_t live = 0;
  int64_t peak = 0;
};

// Host memory for tensors, first fit in one reserved address range. Freed blocks keep their pages,
// so a step that repeats the last one's allocations causes no page fault. Thread-safe.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr int64_t kAlignment = 64;

  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Uninitialised. Throws RunError rather than pass the limit.
  Buffer allocate(int64_t bytes);

  // Bounds the live bytes, and with them the resident ones.
  void set_limit(int64_t bytes);
  MemoryUse use() const;

 private:
  void release(int64_t offset, int64_t bytes);
  void grow(int64_t end);
  void give_back(Range range);

  mutable std::mutex mutex_;
  std::byte* mapping_ = nullptr;
  std::byte* base_ = nullptr;
  int64_t reserved_;
  int64_t mapped_ = 0;  // bytes from the base that are readable and writable
  FreeList free_{0};
  int64_t limit_ = std::numeric_limits<int64_t>::max();
  MemoryUse use_;
};

}  // namespace zerodrift
