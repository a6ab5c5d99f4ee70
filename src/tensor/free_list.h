#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

#include "base/integers.h"

namespace zerodrift {

// The unused parts of a range of offsets, handed out first fit. Not thread-safe.
class FreeList {
 public:
  explicit FreeList(int64_t size) : blocks_{{0, size}} {}

  // Absent if no block is that large.
  std::optional<int64_t> first_fit(int64_t size) const {
    const auto block =
        std::ranges::find_if(blocks_, [&](const auto& entry) { return entry.second >= size; });
    return block != blocks_.end() ? std::optional(block->first) : std::nullopt;
  }

  // `offset` is what first_fit(size) gave.
  void take(int64_t offset, int64_t size) {
    auto node = blocks_.extract(offset);
    node.key() += size;
    node.mapped() -= size;
    if (node.mapped() > 0) blocks_.insert(std::move(node));
  }

  // Returns the free block that it has become part of.
  Range give_back(int64_t offset, int64_t size) {
    auto block = blocks_.emplace(offset, size).first;
    if (const auto next = std::next(block); next != blocks_.end() && offset + size == next->first) {
      block->second += next->second;
      blocks_.erase(next);
    }
    if (block != blocks_.begin()) {
      if (const auto previous = std::prev(block); previous->first + previous->second == offset) {
        previous->second += block->second;
        blocks_.erase(block);
        block = previous;
      }
    }
    return {block->first, block->first + block->second};
  }

  // Offset to size.
  const std::map<int64_t, int64_t>& blocks() const { return blocks_; }

 private:
  std::map<int64_t, int64_t> blocks_;
};

}  // namespace zerodrift
