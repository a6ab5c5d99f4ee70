#include "tensor/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/machine.h"
#include "base/text.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace zerodrift {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

// AddressSanitizer sees the arena as one block unless it is told where the tensors are.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kGuardBytes = Arena::kAlignment;
void forbid(std::byte* at, int64_t bytes) { __asan_poison_memory_region(at, bytes); }
void allow(std::byte* at, int64_t bytes) { __asan_unpoison_memory_region(at, bytes); }
#else
constexpr int64_t kGuardBytes = 0;
void forbid(std::byte* /*at*/, int64_t /*bytes*/) {}
void allow(std::byte* /*at*/, int64_t /*bytes*/) {}
#endif

}  // namespace

// Address space alone is reserved. Where even that is limited, take what can be had.
Arena::Arena()
    : reserved_(round_up(std::min(2 * physical_memory(), reservable_address_space()), kHugePage)) {
  void* mapping = MAP_FAILED;
  while ((mapping = mmap(nullptr, reserved_ + kHugePage, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) == MAP_FAILED) {
    if (reserved_ <= 4 * kHugePage) {
      fail<RunError>("cannot reserve address space for tensors; raise `ulimit -v`");
    }
    reserved_ = round_up(reserved_ / 2, kHugePage);
  }
  mapping_ = static_cast<std::byte*>(mapping);
  const auto address = reinterpret_cast<intptr_t>(mapping);
  base_ = mapping_ + (round_up(address, kHugePage) - address);
  madvise(base_, reserved_, MADV_HUGEPAGE);
  free_ = FreeList(reserved_);
}

Arena::~Arena() {
  allow(base_, mapped_);
  munmap(mapping_, reserved_ + kHugePage);
}

Buffer Arena::allocate(int64_t bytes) {
  const int64_t counted = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  const int64_t size = counted + kGuardBytes;
  int64_t offset = 0;
  {
    const std::lock_guard lock(mutex_);
    if (counted > limit_ - use_.live) {
      fail<RunError>("max_memory leaves {} for tensors; {} are in use and {} more are needed",
                     format_bytes(limit_), format_bytes(use_.live), format_bytes(counted));
    }
    const std::optional<int64_t> fit = free_.first_fit(size);
    if (!fit) {
      fail<RunError>("out of memory: tensors need more than {} of address space; see `ulimit -v`",
                     format_bytes(reserved_));
    }
    offset = *fit;
    if (offset + size > mapped_) grow(offset + size);
    free_.take(offset, size);
    use_.live += counted;
    use_.peak = std::max(use_.peak, use_.live);
    allow(base_ + offset, bytes);
  }
  return {base_ + offset,
          [self = shared_from_this(), offset, size](std::byte*) { self->release(offset, size); }};
}

void Arena::grow(int64_t end) {
  const int64_t mapped = round_up(end, kHugePage);
  if (mprotect(base_ + mapped_, mapped - mapped_, PROT_READ | PROT_WRITE) != 0) {
    fail<RunError>("out of memory: the system refused {} for tensors", format_bytes(mapped));
  }
  forbid(base_ + mapped_, mapped - mapped_);
  // Gaps have pushed the range past the limit. From here on, free blocks hold no pages.
  if (mapped > limit_ && mapped_ <= limit_) {
    madvise(base_, reserved_, MADV_NOHUGEPAGE);
    for (const auto& [offset, size] : free_.blocks()) give_back({offset, offset + size});
  }
  mapped_ = mapped;
}

void Arena::give_back(Range range) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const Range pages{round_up(range.begin, page), std::min(range.end, mapped_) / page * page};
  if (!pages.empty()) madvise(base_ + pages.begin, pages.size(), MADV_DONTNEED);
}

void Arena::release(int64_t offset, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  forbid(base_ + offset, bytes);
  use_.live -= bytes - kGuardBytes;
  const Range block = free_.give_back(offset, bytes);
  if (mapped_ > limit_) give_back(block);
}

void Arena::set_limit(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
}

MemoryUse Arena::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

}  // namespace zerodrift
