#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace zerodrift {

// An XXH3-128 hash. It finds accidents, not forgeries.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  static Digest of(std::span<const std::byte> bytes);
  static Digest of(std::string_view text) { return of(std::as_bytes(std::span(text))); }

  std::string hex() const;
  bool operator==(const Digest&) const = default;
};

// Hashes a stream; how the stream is cut into calls does not matter.
class Hasher {
 public:
  Hasher();
  ~Hasher();
  Hasher(const Hasher&) = delete;
  Hasher& operator=(const Hasher&) = delete;

  void add(std::span<const std::byte> bytes);
  void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
  void add(int64_t value) { add(std::as_bytes(std::span(&value, 1))); }
  Digest finish() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace zerodrift
