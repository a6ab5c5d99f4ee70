#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/integers.h"
#include "kernels/cuda/runtime.h"

namespace zerodrift::gpu {

// Launches, with copies of their arguments.
class Recording {
 public:
  size_t size() const { return kernels_.size(); }
  const std::vector<const void*>& kernels() const { return kernels_; }

  void add(const Launch& launch, std::span<const size_t> sizes) {
    constexpr int64_t kAlignment = alignof(std::max_align_t);
    const int64_t first = std::ssize(offsets_) - 1;
    for (size_t i = 0; i < sizes.size(); ++i) {
      const int64_t offset = offsets_.back();
      offsets_.push_back(offset + round_up(static_cast<int64_t>(sizes[i]), kAlignment));
      bytes_.resize(offsets_.back());
      std::copy_n(static_cast<const std::byte*>(launch.arguments[i]), sizes[i], &bytes_[offset]);
    }
    kernels_.push_back(launch.kernel);
    entries_.push_back({launch.grid, {first, first + std::ssize(sizes)}});
  }

  // Valid until the next call.
  Launch at(size_t index) {
    const auto [grid, arguments] = entries_[index];
    addresses_.clear();
    for (int64_t i = arguments.begin; i < arguments.end; ++i) {
      addresses_.push_back(&bytes_[offsets_[i]]);
    }
    return {kernels_[index], grid, addresses_};
  }

  // `other` has the same kernels.
  bool same_launch(size_t index, const Recording& other) const {
    return entries_[index].grid == other.entries_[index].grid &&
           std::ranges::equal(bytes_of(index), other.bytes_of(index));
  }

 private:
  struct Entry {
    Grid grid;
    Range arguments;
  };

  std::span<const std::byte> bytes_of(size_t index) const {
    const Range arguments = entries_[index].arguments;
    return {bytes_.data() + offsets_[arguments.begin], bytes_.data() + offsets_[arguments.end]};
  }

  std::vector<const void*> kernels_;
  std::vector<Entry> entries_;
  std::vector<int64_t> offsets_ = {0};  // of each argument's bytes, and of their end
  std::vector<std::byte> bytes_;
  std::vector<void*> addresses_;
};

}  // namespace zerodrift::gpu
